"""HCCL's time-outs and buffers, and the allocator's setting, as a training run gets them."""

import json
import re
from types import SimpleNamespace

import pytest

from megatron_npu.backends import cluster
from megatron_npu.errors import OptionError
from megatron_npu.planner.buffers import Buffers
from megatron_npu.planner.layout import Layout
from megatron_npu.settings.options import OPTIONS
from tests.skips import needs_emulator, needs_training
from tests.training.scripts import pretrain_forked

REPORTING = """
import json, os, runpy, torch
from megatron_npu.emulator.hccl.communicator import COMMUNICATORS
runpy.run_module("megatron_npu.pretrain_gpt", run_name="__main__")
sizes = [[c.label, c.buffer_megabytes] for c in COMMUNICATORS.values() if c.size > 1]
is_expandable = all(segment["is_expandable"] for segment in torch.npu.memory_snapshot())
timeouts = [os.environ[f"HCCL_{name}_TIMEOUT"] for name in ("CONNECT", "EXEC")]
os.write(1, f"result: {json.dumps([sizes, is_expandable, timeouts])}{os.linesep}".encode())
"""
UNSET = dict.fromkeys(("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT", "PYTORCH_NPU_ALLOC_CONF"))


def run(flags, ranks=2, **variables):
    flags += " --train-iters 1 --global-batch-size 8"
    result = pretrain_forked(flags, ("-c", REPORTING), ranks, **UNSET | variables)
    reported = re.search(r"result: (.*?\]\])\s*(result|\n)", result.stdout)[1]
    return *json.loads(reported), result.stdout + result.stderr


@pytest.mark.npu
@needs_emulator
@needs_training
def test_a_run_gets_the_defaults_and_the_buffers_that_it_asks_for():
    flags = "--distributed-timeout-minutes 30 --hccl-group-buffer dp_cp:64;cp2:8"
    sizes, is_expandable, timeouts, log = run(flags)
    assert (is_expandable, timeouts) == (True, ["1800", "1620"])
    assert "Using HCCL_CONNECT_TIMEOUT=1800 HCCL_EXEC_TIMEOUT=1620 PYTORCH_NPU_ALLOC_CONF=" in log
    assert dict(sizes)["dp_cp"] == 64
    assert dict(sizes)[""] == 200
    assert "only MindSpeed makes: cp2" in log


@pytest.mark.npu
@pytest.mark.exhaustive
@needs_emulator
@needs_training
def test_the_users_own_variables_win():
    own = {"HCCL_EXEC_TIMEOUT": 0, "PYTORCH_NPU_ALLOC_CONF": "max_split_size_mb:512"}
    _, is_expandable, timeouts, log = run("", **own)
    assert (is_expandable, timeouts) == (False, ["600", "0"])
    assert "Using HCCL_CONNECT_TIMEOUT=600. " in log


@pytest.mark.parametrize(
    ("limit", "expected"), [("540", 540), ("0", 600), ("9999", 600), ("", 600)]
)
def test_a_stalled_rank_knows_hccls_limit(monkeypatch, limit, expected):
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", limit)
    assert cluster.longest_wait(600) == expected


def test_buffer_sizes_are_read_under_mindspeeds_names_too():
    read = OPTIONS["hccl_group_buffer"].check
    assert read("dp:200; exp:400;") == read({"dp": 200, "ep": 400}) == {"dp": 200, "ep": 400}
    for bad, words in (("tp", "each from 1"), ("tp:0", "each from 1"), ("tpp:9", "mean tp?")):
        with pytest.raises(OptionError, match=re.escape(words)):
            read(bad)


MOE = "--num-experts 4 --disable-bias-linear --moe-aux-loss-coeff 0.1 --moe-token-dispatcher-type"
# The ranks, tp, pp, ep, virtual stages, the distributed optimizer and the dispatcher.
LAYOUTS = {
    "experts": (2, 1, 1, 2, 1, False, "alltoall"),
    "interleaved": (2, 1, 2, 1, 2, False, None),
    "tensor and data": (4, 2, 1, 1, 1, True, None),
    "experts and data": (4, 1, 1, 2, 1, True, "allgather"),
    "experts and tensor": (4, 2, 1, 2, 1, False, "alltoall"),
}


@pytest.mark.npu
@pytest.mark.newest
@needs_emulator
@needs_training
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.variations(*(LAYOUTS.keys() - {"experts"}))
def test_the_planner_counts_the_buffers_that_a_run_makes(name):
    ranks, tp, pp, ep, chunks, is_sharded, dispatcher = LAYOUTS[name]
    dp = ranks // tp // pp
    layout = Layout(tp, tp > 1, pp, dp, ep, 2, 4 // dp, chunks, 0, is_sharded, bool(dispatcher))
    flags = " ".join(layout.flags([4 // (pp * chunks)] * (pp * chunks)))
    flags += " --num-layers 4 --hccl-group-buffer tp:70;tp_ep_pp:30;ep_dp:11"
    sizes, *_ = run(f"{flags} {MOE} {dispatcher}" if dispatcher else flags, ranks)
    model = SimpleNamespace(is_tied=True, dispatcher=dispatcher)
    buffers = Buffers(by_group={"tp": 70, "tp_ep_pp": 30, "ep_dp": 11})
    assert buffers.bytes_of(layout, model) == 2 * 2**20 * sum(size for _, size in sizes), sizes
