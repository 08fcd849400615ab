"""Rehearse the recipes at full size, and show where their computing and their memory go.

megatron-npu emulate -- python -m benchmarks.recipes [RECIPE[:NODES] ...]
"""

import collections
import os
import subprocess
import sys
from pathlib import Path

import megatron_npu
from megatron_npu.backends.chips import ALIASES, CHIPS
from megatron_npu.rehearsal.clock.costs import Costs
from megatron_npu.rehearsal.clock.step import seconds_of
from megatron_npu.rehearsal.events import ATTENTION, MATMUL, OTHER, Kernel
from megatron_npu.rehearsal.request import Request

CHIP = CHIPS[ALIASES["A2"]]
EXAMPLES = Path(__file__).parents[1] / "examples"
RECIPES = ("llama3_8b", "qwen3_8b", "deepseek_mla", "qwen3_30b_a3b:2", "mixtral_8x7b:4")
OPERATORS_SHOWN = 12


def request_of(recipe, nodes):
    variables = {
        "TORCHRUN": "echo",
        "NNODES": str(nodes),
        "DATA": "-",
        "TOKENIZER": "-",
        "RUN": "-",
    }
    line = subprocess.check_output(
        [EXAMPLES / f"{recipe}.sh"], env=os.environ | variables, text=True
    )
    return Request(tuple(line.partition("pretrain_gpt")[2].split()), 8 * nodes, CHIP)


def other_kernels(rehearsal):
    """Return the seconds of each operator outside GEMMs and attention, as the stages' mean."""
    seconds, costs = collections.Counter(), Costs(CHIP)
    for recording in rehearsal.recordings:
        for event, count in collections.Counter(
            recording.lengthened(rehearsal.job.repeats)
        ).items():
            if isinstance(event, Kernel) and event.work.kind == OTHER:
                seconds[event.name] += count * costs.of_kernel(event) / len(rehearsal.stages)
    return seconds


def main(recipes):
    megatron_npu.exec_adaptation()
    from megatron_npu.rehearsal.rehearsal import play_stages, validate

    for recipe in recipes:
        name, _, nodes = recipe.partition(":")
        request = request_of(name, int(nodes or 1))
        rehearsal = play_stages(request, validate(request)[0])
        seconds = seconds_of(rehearsal.recordings, rehearsal.job.repeats, Costs(CHIP))
        share = seconds[OTHER] / (seconds[MATMUL] + seconds[ATTENTION] + seconds[OTHER])
        needed = max(played.stage.needed_bytes for played in rehearsal.stages)
        print(f"{name} on {request.devices} devices needs {needed / 2**30:.2f} GiB")
        parts = ", ".join(f"{kind} {value:.2f}" for kind, value in seconds.items())
        print(f"  Modelled: {sum(seconds.values()):.2f} s a step: {parts}")
        largest = other_kernels(rehearsal).most_common(OPERATORS_SHOWN)
        listing = ", ".join(f"{operator} {value:.2f}" for operator, value in largest)
        print(f"  Outside GEMMs and attention, {share:.1%} of the computing: {listing}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or RECIPES)
