"""The planner's arithmetic against brute force, and against a simulation of Megatron's schedule."""

import heapq
import itertools
import json
import random

import numpy
import pytest
from megatron.core.pipeline_parallel import schedules

from megatron_npu.planner import schedule, search
from megatron_npu.planner.cost import Costs
from megatron_npu.planner.network import Network
from megatron_npu.planner.stages import best_split
from tests.checkpoints.families import command
from tests.planner.synthetic import synthetic_profile

pytestmark = [pytest.mark.host, pytest.mark.newest]


def splits(layers, stages):
    for cuts in itertools.combinations(range(1, layers), stages - 1):
        yield list(itertools.pairwise([0, *cuts, layers]))


@pytest.mark.parametrize("seed", range(40))
def test_the_split_equals_brute_force(seed):
    generator = numpy.random.default_rng(seed)
    layers = int(generator.integers(1, 10))
    stages = int(generator.integers(1, layers + 1))
    costs = generator.random((stages, layers + 1, layers + 1))
    costs[generator.random(costs.shape) < 0.3] = numpy.inf

    def worst(spans):
        return max(costs[stage][span] for stage, span in enumerate(spans))

    least, found = (
        min(map(worst, splits(layers, stages))),
        best_split(lambda *at: costs[at], layers, stages, layers),
    )
    if least == numpy.inf:
        assert found is None
    else:
        assert (sum(found), len(found), min(found) > 0) == (layers, stages, True)
        assert worst(itertools.pairwise([0, *itertools.accumulate(found)])) == least


def simulate(forward, backward, ranks, micro_batches):
    """Event by event, in the order of Megatron's own table. Returns each rank's last moment."""
    chunks, queues = len(forward) // ranks, []
    table = schedules.get_schedule_table(micro_batches, chunks, ranks)
    for rank in range(ranks):
        forwards = [("F", batch, chunk * ranks + rank) for batch, chunk in table]
        backwards = [("B", batch, (chunks - 1 - chunk) * ranks + rank) for batch, chunk in table]
        ahead = ranks - rank - 1 if chunks == 1 else (ranks - rank - 1) * 2 + (chunks - 1) * ranks
        queue = [forwards.pop(0) for _ in range(min(ahead, len(table)))]
        while backwards:
            queue += [forwards.pop(0), backwards.pop(0)] if forwards else [backwards.pop(0)]
        queues.append(queue)
    arrived = {("F", batch, 0) for batch in range(micro_batches)}
    events, busy, clock, last = [], set(), 0.0, [0.0] * ranks
    while events or any(queues):
        for rank, queue in enumerate(queues):
            if queue and rank not in busy and queue[0] in arrived:
                kind, _, stage = task = queue.pop(0)
                heapq.heappush(
                    events, (clock + (forward if kind == "F" else backward)[stage], rank, task)
                )
                busy.add(rank)
        clock, rank, (kind, batch, stage) = heapq.heappop(events)
        busy.remove(rank)
        last[rank] = clock
        is_turning = kind == "F" and stage == len(forward) - 1
        arrived.add(
            ("B", batch, stage) if is_turning else (kind, batch, stage + (1 if kind == "F" else -1))
        )
    return last


@pytest.mark.parametrize("seed", range(40))
def test_the_timeline_equals_a_simulation(seed):
    generator = random.Random(seed)
    ranks = generator.randint(1, 5)
    chunks = generator.randint(1, 3) if ranks > 1 else 1
    batches = generator.randint(1, 4) * ranks if chunks > 1 else generator.randint(1, 12)
    forward, backward = ([generator.uniform(0.1, 3) for _ in range(ranks * chunks)] for _ in "fb")
    ends = [passes[-1].end for passes in schedule.timeline(forward, backward, ranks, batches)]
    assert ends == pytest.approx(simulate(forward, backward, ranks, batches), rel=1e-12)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.variations("1", "2", "3")
def test_pruning_loses_no_plan(seed):
    generator = random.Random(seed)
    profile = synthetic_profile(
        generator.choices(["dense", "moe"][: 1 + seed % 2], k=16), hidden=2048, length=2048
    )
    network, job = (
        Network(profile.links, {}, 8, 16),
        search.Job(16, generator.choice([5, 8, 12]) * 2**30, 32),
    )
    everything = [
        costs.plan(layers)
        for point in profile.points
        for layout in search._layouts(profile, point, job)
        if (
            layers := search._split(
                costs := Costs(profile, network, point, layout), job, job.memory
            )
        )
    ]
    found = search.best_plans(profile, network, job, 3)
    assert [p.step_seconds for p in found] == sorted(p.step_seconds for p in everything)[:3]
    assert all(max(plan.memory) <= job.memory for plan in everything)


@pytest.fixture
def plan(tmp_path):
    synthetic_profile(["dense"] * 30, hidden=4096).write(tmp_path)
    job = "--devices 32 --memory 64GiB --global-batch-size 128"
    return lambda flags="": command("plan", tmp_path, *f"{job} {flags}".split())


def test_a_plans_own_flags_cost_the_same(plan):
    plans = json.loads(plan("--json --top 12 --memory 9GiB"))
    assert [p["step_seconds"] for p in plans] == sorted(p["step_seconds"] for p in plans)
    for each in plans:
        [again] = json.loads(plan(f"--json --exactly {each['flags']}"))
        assert (again["flags"], again["step_seconds"]) == (each["flags"], each["step_seconds"])


def test_links_and_interleaving_count(plan, tmp_path):
    def seconds(flags):
        return json.loads(plan(f"--json --exactly --memory 1TiB {flags}"))[0]["step_seconds"]

    # Two sums of 4 bytes, each less a thirty-second, at 1 GB/s and at 2.
    parameters = (30 * 12 + 16) * 4096**2 + 4096
    gained = seconds("--inter-node-bandwidth 1") - seconds("--inter-node-bandwidth 2")
    assert gained == pytest.approx(2 * 31 / 32 * 4 * parameters / 2e9)
    stages = "--pipeline-model-parallel-size 2"
    assert seconds(f"{stages} --num-layers-per-virtual-pipeline-stage 5") < seconds(stages)
    text = plan(f"--plot {tmp_path}/plan.png")
    assert "layers: measured" in text
    assert "from an assumed 25 GB/s between nodes" in text
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_when_nothing_fits_it_says_by_how_much(plan):
    message = plan("--memory 1GiB")
    needed = float(message.partition("needs ")[2].split()[0])
    assert f"which is {needed - 1:.2f} GiB too much" in message
    assert "s a step" in plan(f"--memory {needed + 0.01}GiB")
    assert "Nothing fits" in plan(f"--memory {needed - 0.01}GiB")
    assert "No layout divides 31 devices" in plan("--devices 31")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "is cut short"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has format version 2"),
        (lambda text: text.replace('"tp": 1', '"tp": "1"'), "is cut short or damaged"),
        (lambda text: text.replace('"head"', '"tail"'), "is cut short or damaged"),
        (lambda text: "[" * 100_000, "is cut short or damaged"),
    ],
)
def test_a_bad_profile_is_refused_by_name(plan, tmp_path, damage, message):
    (path := tmp_path / "profile.json").write_text(damage(path.read_text()))
    assert f"{path} {message}" in plan()
