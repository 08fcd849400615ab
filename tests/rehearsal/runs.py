"""Rehearse a job, or really train it on the emulator."""

import json
import sys
import tempfile
from pathlib import Path

import torch

from tests.support import forked
from tests.training.scripts import SMALL, STYLES

# A rehearsal takes every step's gradients to be clipped.
TINY = (
    f"{SMALL} {STYLES['llama']} --bf16 --mock-data --eval-iters 0 --global-batch-size 8 "
    "--clip-grad 1e-6"
)
LLAMA_8B = (
    f"{STYLES['llama']} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 "
    "--num-attention-heads 32 --num-query-groups 8 --max-position-embeddings 4096 "
    "--attention-dropout 0 --hidden-dropout 0 --vocab-size 128256 --bf16 --micro-batch-size 1 "
    "--seq-length 4096 --train-iters 100 --lr 1e-4"
)


def rehearse(flags, options="--devices 1", **settings):
    command = ("-m", "megatron_npu", "rehearse", *options.split(), "--", *flags.split())
    return forked(*command, check=False, **settings)


def rehearsed(flags, devices=1, options=""):
    result = rehearse(flags, f"--devices {devices} --json {options}")
    assert result.stdout.startswith("{"), result.stderr[-6000:]
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["fits"] else 1)
    return report


def trained(flags, devices, skew=1.0):
    """What each rank of a true run has measured, with a rehearsal's routing and documents."""
    with tempfile.TemporaryDirectory() as folder:
        forked("-m", __name__, folder, skew, *flags.split(), ranks=devices)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(devices)]


def _train(folder, skew):
    from megatron.core.transformer.moe.router import TopKRouter
    from megatron.training import training

    from megatron_npu.emulator.hccl.communicator import COMMUNICATORS
    from megatron_npu.emulator.kernels.registration import host
    from megatron_npu.emulator.tally import Counts, Tally
    from megatron_npu.features.gpt_script import pretrain_gpt
    from megatron_npu.rehearsal.made_up import make_up_documents, routing_map

    routing, train_step, marks = TopKRouter.routing, training.train_step, []

    def made_up_routing(self, *args, **kwargs):
        weights, chosen = routing(self, *args, **kwargs)
        with torch.utils._python_dispatch._disable_current_modes():
            host(chosen).copy_(routing_map(self.config, len(chosen), skew))
        return weights, chosen

    def marking(*args, **kwargs):
        memory = torch.npu.memory_allocated(), torch.npu.max_memory_allocated()
        marks.append((*memory, tally.counts - Counts()))
        if len(marks) > 1:
            torch.npu.reset_peak_memory_stats()
        return train_step(*args, **kwargs)

    TopKRouter.routing, training.train_step = made_up_routing, marking
    make_up_documents(8)
    with Tally() as tally:
        pretrain_gpt()
    third_step = marks[3][2] - marks[2][2]
    measured = {
        "resting_bytes": marks[1][0],
        "first_peak_bytes": marks[1][1],
        "peak_bytes": marks[3][1],
        "hccl_bytes": sum(each.held_megabytes for each in COMMUNICATORS.values()) * 2**20,
        "operations": third_step.operations,
        "host_syncs": third_step.waits.total(),
        "on_ai_cpu": third_step.on_ai_cpu.total(),
    }
    Path(folder, str(torch.distributed.get_rank())).write_text(json.dumps(measured))


if __name__ == "__main__":
    _train(sys.argv.pop(1), float(sys.argv.pop(1)))
