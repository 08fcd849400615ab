"""Device memory, operations and host syncs."""

import gc
import re
import sys

import pytest
import torch

from tests.skips import needs_emulator
from tests.support import command_line, write_files

pytestmark = [pytest.mark.npu, needs_emulator]
MIB = 2**20


def test_the_peak_holds_the_activations_and_no_temporary_of_a_reference_kernel():
    def peak(layers):
        gc.collect()  # or what earlier tests have left could be freed as we measure
        x = torch.ones(1024, 1, 256, device="npu", requires_grad=True)  # 1 MiB
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        for _ in range(layers):  # each saves its output and statistics; its scores would be 8 MiB
            x = torch.ops.npu.npu_fusion_attention(x, x, x, 2, "SBH")[0]
        return (torch.npu.max_memory_allocated() - before) / MIB

    # The allocator may hand out a block that is up to 1 MiB too large.
    assert 1.125 <= peak(1) < 2.2
    assert 18 <= peak(16) < 22


def count(action):
    from megatron_npu.emulator.tally import Tally

    x, many = torch.ones(4, device="npu"), list(torch.ones(25, 2, device="npu"))
    index, mask = torch.zeros(4, dtype=torch.long, device="npu"), x > 0
    with Tally() as tally:
        eval(action, {"torch": torch, "x": x, "many": many, "index": index, "mask": mask})
    return tally.counts.operations.total(), tally.counts.waits.total()


ADAMW = (
    "torch._fused_adamw_(many, many, many, many, [], [x[:1]] * 25, lr=0., beta1=.5, beta2=.5, "
    "weight_decay=0., eps=1., amsgrad=False, maximize=False)"
)
COUNTS = {
    "x * 2 + 1": (2, 0),
    "torch.ones(2) * 2": (0, 0),
    "x.view(2, 2).t()[0].detach(), x.split(2), torch.empty_like(x)": (0, 0),
    "torch.distributed.all_reduce(x)": (0, 0),
    "torch.ops.npu.npu_swiglu(x)": (1, 0),
    "torch._foreach_mul_(many, 2.)": (2, 0),
    ADAMW: (25, 0),
    "torch.ones(2).npu()": (1, 1),
    "torch.ones(2).npu(non_blocking=True)": (1, 1),
    "torch.ones(2).pin_memory().npu()": (1, 1),
    "torch.ones(2).pin_memory().npu(non_blocking=True)": (1, 0),
    "torch.ones(2).pin_memory().copy_(torch.empty(2, device='npu'), non_blocking=True)": (1, 0),
    "torch.tensor([1.], device='npu')": (0, 1),
    "x[torch.zeros(1, dtype=torch.long)]": (1, 1),
    "x.index_fill_(0, index, 2)": (1, 1),
    "x[index]": (1, 0),
    "x.repeat_interleave(2)": (1, 0),
    "x[0].item()": (1, 1),
    "bool(x[0])": (1, 1),
    "x.tolist()": (1, 1),
    "torch.ones(4).copy_(x)": (1, 1),
    "x.nonzero()": (1, 1),
    "x[mask]": (1, 1),
    "x.index_put_((mask,), x[0])": (1, 1),
    "x.masked_select(mask)": (1, 1),
    "index.bincount()": (1, 1),
    "torch.inference_mode()(lambda: (x.half().cpu(), x[0].item()))()": (3, 2),
    "torch.distributed.barrier()": (0, 1),
    "torch.accelerator.synchronize()": (0, 1),
    "torch.cuda.synchronize()": (0, 1),
    "torch.cuda.current_stream().synchronize()": (0, 1),
    "torch.cuda.current_stream().record_event().synchronize()": (0, 1),
}


@pytest.mark.parametrize("action", COUNTS)
def test_operations_and_waits_are_counted_by_the_rule(action):
    assert count(action) == COUNTS[action]


def test_the_operators_that_run_on_the_ai_cpu_are_listed():
    from megatron_npu.emulator.tally import Tally

    index = torch.zeros(4, dtype=torch.long, device="npu")
    with Tally() as tally:
        for data in (index.clone(), index.int(), index.float()):
            data.scatter_(0, index, 1).index_add_(0, index, data.clone())
            data.cumsum(0, dtype=data.dtype).argsort()
    assert sorted(what for what, _ in tally.counts.on_ai_cpu.elements()) == [
        "cumsum in torch.int64",
        "index_add_ in torch.int64",
        "scatter_ in torch.int64",
        "sort in torch.int32",
        "sort in torch.int64",
    ]


SCRIPT = """\
import torch
weight = torch.ones(4, device="npu", requires_grad=True)
optimizers = [torch.optim.SGD([weight], foreach=False) for _ in range(2)]
for step in range(6):
    weight.grad = None
    weight.sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    weight[0].item()
held = [torch.empty(40 << 20, dtype=torch.uint8, device="npu") for _ in range(2)]
print(torch.npu.mem_get_info()[1] >> 20)
for _ in range(2):
    try:
        torch.ones(40 << 20, dtype=torch.uint8, device="npu")
        print("fits")
    except torch.OutOfMemoryError:
        print("out of memory")
    held.clear()
"""


@pytest.mark.newest
@pytest.mark.parametrize("allocator", [None, "expandable_segments:True"])
@pytest.mark.variations("None")
def test_memory_runs_out_at_the_limit_and_the_report_names_each_wait(tmp_path, allocator):
    script = write_files(tmp_path, {"train.py": SCRIPT}) / "train.py"
    options = ("--memory", "110MiB", "--report", "--")
    result = command_line(
        "emulate", *options, sys.executable, script, PYTORCH_NPU_ALLOC_CONF=allocator
    )
    assert result.stdout.splitlines() == ["110", "out of memory", "fits"]
    assert "Peak device memory: 80.0 MiB allocated" in result.stderr
    # The sum, its seed and its gradient's copy, two updates, and the item.
    assert "One iteration, from step 3 to step 4: 6 operations, 1 host syncs" in result.stderr
    assert re.search(rf"1  item  {script}:9\n", result.stderr)


@pytest.mark.parametrize("size", ["2", "1KiB", "-1GiB", "9TiB", "lots"])
def test_a_bad_size_is_refused(size):
    result = command_line("emulate", f"--memory={size}", "--", "true", check=False)
    assert (result.returncode, "such as 2GiB" in result.stderr) == (2, True)
