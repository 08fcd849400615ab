"""Profile on two ranks, plan, and run the printed flags."""

import pytest

from megatron_npu.planner.profile import read_profile
from megatron_npu.planner.profiler.settings import ProfilerSettings
from tests.planner import runs
from tests.skips import needs_emulator, needs_training
from tests.support import ADAPTATION, ON_NPU, forked

pytestmark = needs_training
QUICK = "--prof-warmup-times 0 --prof-repeat-times 1"
DENSE = f"{runs.model_flags(4, 128, 128, 2048)} --bf16"
SPARSE = f"{DENSE} --num-experts 4 --moe-layer-freq [0,1,1,1] --moe-token-dispatcher-type alltoall"
JOB = "--memory 8GiB --global-batch-size 8"


@pytest.fixture(scope="module")
def dense(pretrainers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    pretrainers.call(runs.profile, folder, f"{DENSE} {QUICK} --prof-mbs-limit 8")
    return folder


def test_the_profile_has_each_layout_and_its_sizes(dense):
    profile = read_profile(dense)
    assert (profile.hardware.ranks, profile.hardware.emulated) == (2, ADAPTATION.emulated)
    points = {(p.tp, p.sp, p.micro_batch): p.blocks for p in profile.points}
    assert points.keys() == {
        (*how, n) for how in ((1, False), (2, False), (2, True)) for n in (1, 2, 4)
    }
    layer = points[1, False, 1]["dense"]
    assert layer.parameters == 128 * (256 + 128 + 3 * 384 + 2)
    assert points[2, True, 4]["dense"].output == 128 * 4 * 128 * 2 // 2
    assert points[1, False, 4]["dense"].kept == pytest.approx(4 * layer.kept, rel=0.05)
    assert min(layer.forward, layer.backward, *profile.links["within"].seconds["send"]) > 0


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(f, marks=pytest.mark.exhaustive) if i % 4 else f
        for i, f in enumerate(runs.LAYOUTS)
    ],
)
def test_the_flags_run_in_the_predicted_memory(pretrainers, dense, layout):
    [plan] = runs.plans(dense, f"{JOB} --exactly {layout}")
    _, peak = runs.measure(pretrainers, DENSE, plan, steps=2)
    if ON_NPU:  # the CPU has no allocator to ask
        assert max(plan["memory_bytes"]) == pytest.approx(peak, rel=0.1)


def test_a_model_with_dense_and_sparse_layers(pretrainers, tmp_path):
    pretrainers.call(runs.profile, tmp_path, f"{SPARSE} {QUICK} --prof-mbs-list 2")
    points = {(p.tp, p.sp, p.ep): p.blocks["moe"] for p in read_profile(tmp_path).points}
    assert points.keys() == {(1, False, 1), (1, False, 2), (2, True, 1)}
    assert points[1, False, 2].expert_parameters == 2 * 3 * 128 * 384
    [plan] = runs.plans(tmp_path, f"{JOB} --expert-model-parallel-size 2 --top 1")
    _, peak = runs.measure(pretrainers, SPARSE, plan, steps=2)
    if ON_NPU:  # the CPU has no allocator to ask
        assert max(plan["memory_bytes"]) == pytest.approx(peak, rel=0.1)
    [wider] = runs.plans(tmp_path, f"{JOB} --devices 4 --expert-model-parallel-size 4 --top 1")
    assert wider["basis"]["layers"] == "extrapolated from EP=2"


@needs_emulator
@pytest.mark.newest
def test_running_out_of_memory_ends_a_layout_and_not_the_run(tmp_path):
    flags = f"{DENSE} {QUICK} --prof-path {tmp_path} --prof-mbs-list 1 256"
    command = ["-m", "megatron_npu", "profile", *flags.split()]
    result = forked(*command, MEGATRON_NPU_EMULATOR_MEMORY=64 << 20)
    assert "micro-batch 256: out of memory" in result.stdout
    assert [point.micro_batch for point in read_profile(tmp_path).points] == [1]


@pytest.mark.npu
def test_hccls_buffers_take_their_part_of_the_memory(dense):
    job = "--global-batch-size 8 --exactly --memory 512MiB"
    refusal = runs.command("plan", dense, "--devices", 2, *job.split())
    assert "Nothing fits in 512.0 MiB. The nearest plan needs 8" in refusal
    [plan] = runs.plans(dense, f"{job} --hccl-buffer-size 100 --hccl-group-buffer dp_cp:50")
    assert plan["hccl_bytes"] == 2 * (100 + 50) * 2**20


@pytest.mark.host
def test_each_size_keeps_its_own_number_of_runs(tmp_path):
    settings = ProfilerSettings(tmp_path, "m", "all", 0, [5, 50], micro_batch_sizes=[8, 1, 2])
    assert settings.schedule() == [(1, 50), (2, 50), (8, 5)]
