"""Run a job through a list of faults, one per attempt, and compare it with the unbroken job.

`python -m tests.features.availability.faults COUNT SEED` runs a campaign over all the layouts.
"""

import functools
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.harness.forkserver import ROOT
from tests.harness.launch import can_fork, torchrun
from tests.support import before_python_path, forked, run
from tests.training.scripts import SMALL, STYLES, data_flags

MODEL = f"{STYLES['llama']} --bf16 --global-batch-size 8 --eval-iters 0"
MODEL += " --lr 3e-3 --lr-decay-style cosine"
LAYOUTS = {
    "dp": (2, "--overlap-grad-reduce --overlap-param-gather"),
    "tp": (4, "--tensor-model-parallel-size 2 --sequence-parallel"),
    "pp": (4, "--pipeline-model-parallel-size 2"),
    "ep": (
        4,
        "--num-experts 4 --expert-model-parallel-size 2 --moe-router-enable-expert-bias "
        "--moe-router-score-function sigmoid --moe-router-bias-update-rate 0.05",
    ),
    "dp4": (4, ""),
}
VICTIM = Path(__file__).with_name("victim.py")
PLACES = ("forward", "backward", "optimizer", "save")
SAVE_INTERVAL = 3
HA, REPLICAS = (
    "--enable-high-availability",
    "--use-distributed-optimizer --num-distributed-optimizer-instances 2",
)


class Outcome(NamedTuple):
    results: list  # (step, loss, norm) of each step that the last rank finished
    first_steps: list  # of each attempt
    output: str
    folder: Path


def _restarting(ranks, restarts):
    return [*torchrun(ranks), f"--max-restarts={restarts}", "--monitor-interval=0.1"]


def forking_torchrun(ranks, restarts):
    """The arguments of `forked` for a torchrun that forks its ranks in turn."""
    return ["-m", "tests.features.availability.launcher", *_restarting(ranks, restarts)[3:]]


def suffer(layout, faults, steps, folder, flags=HA, forks=True, **variables):
    size, layout_flags = LAYOUTS[layout]
    if forks and can_fork():
        launch = functools.partial(forked, *forking_torchrun(size, len(faults)))
    else:
        launch = functools.partial(run, *_restarting(size, len(faults)))
    words = (
        f"{SMALL} {data_flags()} {MODEL} {layout_flags} --train-iters {steps} --save {folder}/save"
    )
    words += f" --save-interval {SAVE_INTERVAL} {flags}"
    environment = {"timeout": 120 + 90 * len(faults)} | {
        "FAULT_FOLDER": folder,
        "FAULTS": json.dumps(faults),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    result = launch(
        VICTIM,
        *words.split(),
        PYTHONPATH=before_python_path(ROOT),
        **environment | variables,
    )
    events = [
        json.loads(line) for line in Path(folder, f"events-{size - 1}").read_text().splitlines()
    ]
    firsts = {event["attempt"]: event["step"] for event in reversed(events)}
    results = [(e["step"], e["loss"], e["norm"]) for e in events if "loss" in e]
    return Outcome(
        results, sorted(firsts.values()), result.stdout + result.stderr, Path(folder, "save")
    )


@functools.cache
def unbroken(layout, steps, flags=""):
    """On Megatron's own replicas, with none of our machinery, so that the bits can be the same."""
    with tempfile.TemporaryDirectory() as folder:
        return suffer(layout, [], steps, folder, f"{REPLICAS} {flags} --save-interval 999").results


def seeded_faults(layout, count, seed):
    """The places in turn and rank 0 first. A fault comes in each interval between two saves."""
    generator, faults = random.Random(seed), []
    for index in range(count):
        where, last = PLACES[(index + seed) % len(PLACES)], (index + 1) * SAVE_INTERVAL
        step = last if where == "save" else last - generator.randrange(2)
        rank = generator.randrange(LAYOUTS[layout][0]) if index else 0
        faults.append({"where": where, "step": step, "ranks": [rank]})
    return faults


def assert_no_step_is_lost(layout, faults, folder, flags=HA, **how):
    steps = faults[-1]["step"] + 2
    outcome = suffer(layout, faults, steps, folder, flags, **how)
    assert set(outcome.results) <= set(unbroken(layout, steps))
    assert outcome.results[-1][0] == steps
    assert len(outcome.first_steps) == len(faults) + 1
    for fault, first in zip(faults, outcome.first_steps[1:], strict=True):
        least = fault["step"] + (fault["where"] == "save")
        assert least <= first <= fault["step"] + 1, (fault, first)
    return outcome


if __name__ == "__main__":
    count, seed = map(int, sys.argv[1:])
    for index, layout in enumerate(("dp", "tp", "pp", "ep")):
        faults = seeded_faults(layout, len(range(index, count, 4)), seed + index)
        with tempfile.TemporaryDirectory() as folder:
            assert_no_step_is_lost(layout, faults, folder)
        print(f"{layout}: no step lost in", [(f["where"], *f["ranks"]) for f in faults], flush=True)
