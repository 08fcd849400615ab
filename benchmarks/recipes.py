"""Rehearse the recipes at full size, and show where their computing and their memory go.

megatron-npu emulate -- python -m benchmarks.recipes ["RECIPE[:NODES] [FLAGS]" ...]
"""

import collections
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import megatron_npu
from megatron_npu.backends.chips import ALIASES, CHIPS
from megatron_npu.rehearsal.clock.costs import Costs
from megatron_npu.rehearsal.clock.step import seconds_of
from megatron_npu.rehearsal.events import ATTENTION, MATMUL, OTHER, Collective, Kernel
from megatron_npu.rehearsal.request import Request

CHIP = CHIPS[ALIASES["A2"]]
EXAMPLES = Path(__file__).parents[1] / "examples"
RECIPES = ("llama3_8b", "qwen3_8b", "deepseek_mla", "qwen3_30b_a3b:2", "mixtral_8x7b:4")
OPERATORS_SHOWN = 12


def request_of(recipe, nodes, flags):
    """The flags go after the recipe's tuned layout or, with PLAIN=1, after its plain one."""
    variables = {"TORCHRUN": "echo", "NNODES": str(nodes), "DATA": "-", "TOKENIZER": "-"}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | variables | {"RUN": folder}
        line = subprocess.check_output([EXAMPLES / f"{recipe}.sh"], env=environment, text=True)
    return Request((*line.partition("pretrain_gpt")[2].split(), *flags), 8 * nodes, CHIP)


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


class FreeAllToAll(Costs):
    def of_collective(self, collective, rank):
        return 0 if collective.name == "all_to_all" else super().of_collective(collective, rank)


def all_to_all(rehearsal):
    """Return the seconds of the all-to-alls, and those by which they lengthen the step."""
    recordings, repeats, costs = rehearsal.recordings, rehearsal.job.repeats, Costs(CHIP)
    total = sum(
        count * costs.of_collective(event, recording.rank) / len(recordings)
        for recording in recordings
        for event, count in collections.Counter(recording.lengthened(repeats)).items()
        if isinstance(event, Collective) and event.name == "all_to_all"
    )
    real, free = (seconds_of(recordings, repeats, each) for each in (costs, FreeAllToAll(CHIP)))
    return total, sum(real.values()) - sum(free.values())


def main(recipes):
    megatron_npu.exec_adaptation()
    from megatron_npu.rehearsal.rehearsal import play_stages, validate

    for recipe in recipes:
        first, *flags = recipe.split()
        name, _, nodes = first.partition(":")
        request = request_of(name, int(nodes or 1), flags)
        rehearsal = play_stages(request, validate(request)[0])
        seconds = seconds_of(rehearsal.recordings, rehearsal.job.repeats, Costs(CHIP))
        share = seconds[OTHER] / (seconds[MATMUL] + seconds[ATTENTION] + seconds[OTHER])
        needed = max(played.stage.needed_bytes for played in rehearsal.stages)
        print(f"{recipe} on {request.devices} devices needs {needed / 2**30:.2f} GiB")
        parts = ", ".join(f"{kind} {value:.2f}" for kind, value in seconds.items())
        print(f"  Modelled: {sum(seconds.values()):.2f} s a step: {parts}")
        total, exposed = all_to_all(rehearsal)
        if total:
            print(f"  All-to-all: {total:.2f} s, which lengthens the step by {exposed:.2f} s")
        largest = other_kernels(rehearsal).most_common(OPERATORS_SHOWN)
        listing = ", ".join(f"{operator} {value:.2f}" for operator, value in largest)
        print(f"  Outside GEMMs and attention, {share:.1%} of the computing: {listing}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or RECIPES)
