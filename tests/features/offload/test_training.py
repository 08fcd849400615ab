"""Runs whose optimizer keeps its state in less of the device train, save and resume as others."""

import re

import numpy
import pytest

from tests.harness.pretraining import printed_and_weights, run_pretrain
from tests.skips import needs_training
from tests.training.scripts import STYLES, data_flags, pretrain_forked

pytestmark = needs_training

COMMON = f"{STYLES['llama']} --bf16 --use-distributed-optimizer --eval-iters 0 --train-iters 5"
COMMON += " --global-batch-size 8"
AWARE = "--use-precision-aware-optimizer"
KINDS = {
    "swapped": "--swap-optimizer",
    "remainders": "--reuse-fp32-param",
    "bf16 moments": f"{AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16",
    "on the host": f"{AWARE} --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d",
    "half on the host": f"{AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.5",
}
SINCE = {"bf16 moments": "0.13", "on the host": "0.21", "half on the host": "0.21"}
OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
LAYOUTS = {
    "replicas": OVERLAP,
    "TP": "--tensor-model-parallel-size 2 --sequence-parallel",
    "interleaved": "--pipeline-model-parallel-size 2 --num-layers 4 "
    f"--num-layers-per-virtual-pipeline-stage 1 {OVERLAP}",
    "experts": f"--num-experts 4 --expert-model-parallel-size 2 --moe-grouped-gemm {OVERLAP}",
    "adaptive clipping": "--adaptive-clip-grad-norm 0.5",
    "LoRA": "--lora-target-modules linear_qkv linear_fc1 --pretrained-checkpoint {base}",
    "torch format": "--ckpt-format torch",
}


def kinds(*names):
    def marks(name):
        yield pytest.mark.releases(since=SINCE.get(name, "0.12"), reason="needs this release")
        if "host" in name:
            yield pytest.mark.npu

    return pytest.mark.parametrize("kind", [pytest.param(x, marks=[*marks(x)]) for x in names])


def run(pool, flags):
    results = pool.call_all(run_pretrain, f"{COMMON} {data_flags()} {flags}")
    assert not isinstance(results[-1], str), results[-1]
    return results[-1][0], [weights for _, weights in results]


def assert_ends_alike(ours, plain, kind, lr=1e-2):
    """Only swapping computes the very same. Elsewhere a few weights round the other way."""
    (steps, weights), (plain_steps, plain_weights) = ours, plain
    if kind == "swapped":
        assert (steps[4], weights) == (plain_steps[4], plain_weights)
    assert steps[4] == pytest.approx(plain_steps[4], rel=5e-3)
    ours, plain = (numpy.frombuffer(b"".join(x[0]), "float32") for x in (weights, plain_weights))
    assert numpy.abs(ours - plain).mean() < lr / 50  # where a step moves each weight by about lr


@kinds(*KINDS)
@pytest.mark.variations("bf16 moments", "half on the host")
def test_it_trains_resumes_and_exchanges_checkpoints_with_a_plain_run(pretrainers, tmp_path, kind):
    def from_step_3(flags, folder):
        return run(pretrainers, f"{flags} --load {tmp_path / folder} --ckpt-step 3")

    plain = run(pretrainers, f"--save {tmp_path / 'plain'} --save-interval 3")
    ours = run(pretrainers, f"{KINDS[kind]} --save {tmp_path / 'ours'} --save-interval 3")
    assert_ends_alike(ours, plain, kind)
    steps, weights = from_step_3(KINDS[kind], "ours")
    # Some releases log the mean of a run's first two losses as its second.
    assert (list(steps), steps[4], weights) == ([4, 5], ours[0][4], ours[1])
    assert_ends_alike(from_step_3(KINDS[kind], "plain"), plain, kind)
    assert_ends_alike(from_step_3("", "ours"), plain, kind)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", LAYOUTS)
@kinds("swapped", "remainders", "on the host")
def test_with_other_features(pretrainers, tmp_path, kind, layout):
    base, saved = tmp_path / "base", tmp_path / "saved"
    if layout == "LoRA":
        run(pretrainers, f"--save {base} --save-interval 5")
    # Four layers overshoot at 1e-2, where a millionth more of it halves step 4's gradient norm.
    lr = 1e-3 if layout == "interleaved" else 1e-2
    plain = f"{LAYOUTS[layout].format(base=base)} --lr {lr}"
    flags = f"{plain} {KINDS[kind]}"
    ours = run(pretrainers, f"{flags} --save {saved} --save-interval 3")
    assert_ends_alike(ours, run(pretrainers, plain), kind, lr)
    assert run(pretrainers, f"{flags} --load {saved} --ckpt-step 3")[1] == ours[1]


@kinds("swapped", "remainders", "on the host")
@pytest.mark.variations("remainders", "on the host")
def test_fine_tuning_starts_from_the_loaded_weights(pretrainers, tmp_path, kind):
    run(pretrainers, f"--save {tmp_path} --save-interval 5 --seed 7")
    tuning = f"--load {tmp_path} --finetune"
    assert_ends_alike(run(pretrainers, f"{tuning} {KINDS[kind]}"), run(pretrainers, tuning), kind)


def test_it_saves_while_fp16_still_skips_every_step(pretrainers, tmp_path):
    def in_fp16(flags):
        common = COMMON.replace("--bf16", "--fp16 --accumulate-allreduce-grads-in-fp32")
        results = pretrainers.call_all(printed_and_weights, f"{common} {data_flags()} {flags}")
        return [weights for _, weights in results]

    saved = in_fp16(f"--swap-optimizer --save {tmp_path} --save-interval 2")
    assert in_fp16(f"--swap-optimizer --load {tmp_path} --ckpt-step 2") == saved


@pytest.mark.exhaustive
@pytest.mark.releases(since="0.14", reason="has the flag")
@kinds("swapped")
def test_main_weights_come_from_an_fp32_checkpoint_if_asked(pretrainers, tmp_path, kind):
    in_fp32 = f"{COMMON.replace('--bf16', '')} {data_flags()} --ckpt-format torch"
    pretrainers.call_all(run_pretrain, f"{in_fp32} --save {tmp_path} --save-interval 2")
    flags = f"--ckpt-format torch --load {tmp_path} --ckpt-step 2 --no-load-optim"
    flags += " --load-main-params-from-ckpt"
    assert_ends_alike(run(pretrainers, f"{flags} {KINDS[kind]}"), run(pretrainers, flags), kind)


@pytest.mark.exhaustive
@kinds("swapped", "on the host")
def test_the_logged_norm_of_the_weights_counts_them_all(pretrainers, kind):
    def norm(flags):
        flags = f"{COMMON} {data_flags()} --log-params-norm {flags}"
        printed, _ = pretrainers.call_all(printed_and_weights, flags)[-1]
        return float(re.findall(r"params norm: (\S+)", printed)[-1])

    assert norm(KINDS[kind]) == pytest.approx(norm(""), rel=1e-2)


@pytest.mark.releases(before="0.21", reason="which has corrected it")
def test_an_optimizer_on_the_host_that_would_load_wrongly_is_refused():
    result = pretrain_forked(f"{COMMON} {KINDS['on the host']}", check=False)
    assert "--optimizer-cpu-offload needs Megatron 0.21" in result.stderr
