"""FSDP through Megatron's own `pretrain`: building, loading, saving and resuming."""

import json
import re
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from megatron_npu.checkpoints.formats.torch_dist import Reader
from megatron_npu.errors import MegatronNpuError
from megatron_npu.features.fsdp import units
from tests.checkpoints.families import convert
from tests.harness.pretraining import printed_and_weights, run_pretrain
from tests.skips import needs_training
from tests.training.scripts import data_flags, logged, pretrain_forked
from tests.training.test_checkpointing import LLAMA, rewind

pytestmark = needs_training
FSDP2, FSDP1 = "--use-torch-fsdp2", "--use-fsdp1 param_dtype=fp32"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


def steps_of(pool, flags):
    return pool.call_all(run_pretrain, f"{data_flags()} {LLAMA} {flags}")[-1][0]


def assert_same_steps(steps, expected):
    assert list(steps) == list(expected)
    for step in steps:
        assert steps[step][0] == pytest.approx(expected[step][0], abs=1e-4)
        assert steps[step][1] == pytest.approx(expected[step][1], abs=2e-3)  # as printed


RESUMED = {
    "fsdp2": f"{FSDP2} --bf16 --adaptive-clip-grad-norm 0.5",
    "replicas": f"{FSDP2} --fsdp2-config-path {{}}/fsdp2.yaml "
    "--distributed-backend npu:hccl,cpu:gloo",
    "fsdp1, whole": "--use-fsdp1 sharding_strategy=no",
    "fsdp1": "--use-fsdp1 --bf16 --init-model-with-meta-device",
}


@pytest.mark.parametrize("case", RESUMED)
@pytest.mark.variations("replicas", "fsdp1, whole")
def test_a_resumed_run_ends_with_the_same_weights_and_moments(pretrainers, tmp_path, case):
    (tmp_path / "fsdp2.yaml").write_text("sharding_size: 1\noffload_to_cpu: true\n")
    flags = f"{data_flags()} {LLAMA} {RESUMED[case].format(tmp_path)} --save-interval 2"
    whole = pretrainers.call_all(run_pretrain, f"{flags} --save {tmp_path}/a")
    rewind(tmp_path / "a", 2)
    resumed = pretrainers.call_all(run_pretrain, f"{flags} --load {tmp_path}/a --save {tmp_path}/b")
    assert list(resumed[-1][0]) == [3, 4]
    assert [weights for _, weights in resumed] == [weights for _, weights in whole]
    a, b = (Reader(tmp_path / name / "iter_0000004") for name in "ab")
    saved = FileSystemReader(a.folder).read_metadata().state_dict_metadata
    key = "optimizer.state.decoder.layers.1.mlp.linear_fc2.weight.exp_avg_sq"
    a.shapes[key] = b.shapes[key] = tuple(saved[key].size)
    assert a.read(key).any()
    assert torch.equal(a.read(key), b.read(key))


@pytest.fixture(scope="module")
def unsharded(pretrainers, tmp_path_factory):
    """A folder with the same weights in two formats, and the unsharded run from them."""
    folder = tmp_path_factory.mktemp("unsharded")
    for name in ("torch", "torch_dist"):
        steps_of(pretrainers, f"--ckpt-format {name} --save {folder}/{name} --save-interval 4")
    return folder, steps_of(pretrainers, f"{NO_DROPOUT} --load {folder}/torch_dist --finetune")


STARTS = {
    "fsdp2, meta": f"{FSDP2} --init-model-with-meta-device --load {{}}/torch",
    "fsdp1": f"{FSDP1} --load {{}}/torch",
    "fsdp2, torch_dist": f"{FSDP2} --init-model-with-meta-device --load {{}}/torch_dist",
    "unsharded": "--init-model-with-meta-device --load {}/torch",
}


@pytest.mark.parametrize("case", STARTS)
@pytest.mark.variations("fsdp2, torch_dist", "fsdp1")
def test_get_dist_model_load_from_pt(pretrainers, unsharded, tmp_path, case):
    folder, expected = unsharded
    model_file = {"model_id": "gpt", "patch": {"get_dist_model_load_from_pt": True}}
    (tmp_path / "model.json").write_text(json.dumps(model_file))
    flags = f"{NO_DROPOUT} {STARTS[case].format(folder)} --patch-config {tmp_path}/model.json"
    assert_same_steps(
        steps_of(pretrainers, f"{flags} --save {tmp_path} --save-interval 4"), expected
    )
    assert (tmp_path / "iter_0000004/.metadata").exists()


def with_the_devices_before_sharding(flags):
    devices, ready = [], units.ready_to_shard

    def spy(model, *args):
        devices.append({param.device.type for param in model.parameters()})
        return ready(model, *args)

    with mock.patch.object(units, "ready_to_shard", spy):
        return run_pretrain(flags), devices[0]


def test_a_build_on_the_meta_device_equals_an_eager_one(pretrainers):
    flags = f"{data_flags()} {LLAMA} {FSDP2} --num-experts 2 --moe-router-enable-expert-bias "
    flags += "--moe-router-score-function sigmoid --moe-grouped-gemm --bf16"  # which has a buffer
    eager = pretrainers.call_all(run_pretrain, flags)
    meta = pretrainers.call_all(
        with_the_devices_before_sharding, f"{flags} --init-model-with-meta-device"
    )
    assert [devices for _, devices in meta] == [{"cpu"}, {"meta"}]
    assert [result for result, _ in meta] == eager


def test_a_checkpoint_without_optimizer_and_its_conversion(pretrainers, tmp_path):
    saving = f"--save {tmp_path}/dcp --save-interval 4 --no-save-optim --no-save-rng"
    steps_of(pretrainers, f"{FSDP2} {saving}")
    flags = f"{data_flags()} {LLAMA} {FSDP2} --load {tmp_path}/dcp"
    assert "megatron-npu convert" in pretrainers.call(refusal, f"--load {tmp_path}/dcp")
    longer = pretrainers.call_all(run_pretrain, f"{flags} --train-iters 5")[-1][0]
    assert list(longer) == [5]
    assert not steps_of(
        pretrainers, f"{FSDP2} --load {tmp_path}/dcp --skip-train --no-load-rng --no-load-optim"
    )
    expected = steps_of(pretrainers, f"{NO_DROPOUT} {FSDP1} --load {tmp_path}/dcp --finetune")
    convert(tmp_path / "dcp", tmp_path / "dist")
    assert_same_steps(steps_of(pretrainers, f"{NO_DROPOUT} --load {tmp_path}/dist"), expected)


@pytest.mark.parametrize("fsdp", [FSDP2, FSDP1])
@pytest.mark.variations(FSDP1)
def test_loaded_buffers_and_the_weights_norm_are_those_of_all_ranks(pretrainers, tmp_path, fsdp):
    flags = f"{data_flags()} {LLAMA} {NO_DROPOUT} --num-experts 4 --moe-router-enable-expert-bias "
    flags += (
        "--moe-router-score-function sigmoid --moe-router-bias-update-rate 0.1 --log-params-norm"
    )
    pretrainers.call(run_pretrain, f"{flags} --save {tmp_path} --save-interval 4")
    flags += f" --load {tmp_path} --finetune --lr 1e-3"
    logs = [pretrainers.call_all(printed_and_weights, f"{flags} {f}")[-1][0] for f in ("", fsdp)]
    expected, actual = (re.findall(r"(?:lm loss|params norm): (\S+)", log) for log in logs)
    assert len(expected) == 8
    assert [*map(float, actual)] == pytest.approx([*map(float, expected)], rel=1e-4)


def refusal(flags):
    try:
        return run_pretrain(f"{data_flags()} {LLAMA} {flags}")
    except MegatronNpuError as error:
        return str(error)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fsdp2-config-path x.yaml", "Add --use-torch-fsdp2"),
        (f"{FSDP1} {FSDP2}", "exclude each other"),
        (f"{FSDP1} --use-distributed-optimizer --fp16", "the distributed optimizer or fp16"),
        (f"{FSDP2} --lora-target-modules linear_qkv", "does not combine with LoRA"),
        (f"{FSDP2} --load {{}}/torch_dist", "Pass --finetune"),
        (
            f"{FSDP2} --load {{0}}/torch --finetune --save {{0}}/torch --save-interval 4",
            "would write into",
        ),
        (f"{FSDP2} --load {{}}/torch --finetune --ffn-hidden-size 64", "do not fit this model"),
        ("--get-dist-model-load-from-pt --load {}/torch --lora-target-modules linear_qkv", "LoRA"),
    ],
)
def test_refusals(pretrainers, unsharded, flags, message):
    assert message in pretrainers.call(refusal, flags.format(unsharded[0]))


@pytest.mark.exhaustive
def test_with_tensor_parallelism_it_starts_from_other_weights_resumes_and_converts(
    unsharded, tmp_path
):
    folder, expected = unsharded

    def steps(flags):
        return logged(
            pretrain_forked(
                f"{LLAMA} {NO_DROPOUT} {flags}", ranks=4 if "--tensor-model" in flags else 2
            )
        )

    layout = f"{FSDP2} --tensor-model-parallel-size 2 --sequence-parallel"
    layout += " --init-model-with-meta-device --padded-vocab-size 256"
    whole = steps(
        f"{layout} --pretrained-checkpoint {folder}/torch_dist "
        f"--save {tmp_path}/a --save-interval 2"
    )
    assert_same_steps(whole, expected)
    resumed = steps(f"{layout} --load {tmp_path}/a --ckpt-step 2")
    assert [norm for _, norm in resumed.values()] == [whole[3][1], whole[4][1]]
    convert(tmp_path / "a", tmp_path / "b")
    assert_same_steps(
        steps(f"--load {tmp_path}/b"), steps(f"{layout} --load {tmp_path}/a --finetune")
    )
    other = pretrain_forked(f"{LLAMA} {FSDP2} --load {tmp_path}/a --ckpt-step 2", check=False)
    assert "--tensor-model-parallel-size 2, and resumes only with that" in other.stderr


@pytest.mark.host
def test_tied_embeddings_and_a_single_connection_are_no_obstacle():
    assert len(logged(pretrain_forked(FSDP2, ranks=2, CUDA_DEVICE_MAX_CONNECTIONS="1"))) == 4


NAN_AT_STEP_2 = """
import itertools, os
from megatron.core.models.gpt import GPTModel
from megatron_npu.pretrain_gpt import main
forward, calls = GPTModel.forward, itertools.count(1)
def poisoned(*args, **kwargs):
    losses = forward(*args, **kwargs)
    if next(calls) == 2 and os.environ["RANK"] == "1":
        losses.register_hook(lambda grad: grad * float("nan"))
    return losses
GPTModel.forward = poisoned
main()
"""


@pytest.mark.host
@pytest.mark.parametrize("fsdp", [FSDP2, FSDP1])
@pytest.mark.variations(FSDP1)
def test_a_nan_gradient_ends_the_run_before_it_is_stepped_or_saved(tmp_path, fsdp):
    flags = f"{LLAMA} {fsdp} --save {tmp_path} --save-interval 1 --rerun-mode disabled"
    result = pretrain_forked(flags, ("-c", NAN_AT_STEP_2), ranks=2, check=False)
    assert "a gradient under FSDP is NaN" in result.stderr
    assert [path.name for path in tmp_path.glob("iter_*")] == ["iter_0000001"]


def rerun_iteration_at_the_end(flags):
    from megatron.core.rerun_state_machine import get_rerun_state_machine
    from megatron.training import training

    seen, step = [], training.train_step

    def spy(*args, **kwargs):
        result = step(*args, **kwargs)
        seen.append(get_rerun_state_machine().current_iteration)
        return result

    with mock.patch.object(training, "train_step", spy):
        run_pretrain(f"{LLAMA} {FSDP2} --rerun-mode validate_results {flags}")
    return seen[-1]


@pytest.mark.releases(before="0.14", reason="later ones save no rerun state in torch_dcp")
def test_the_rerun_state_is_resumed(pretrainers, tmp_path):
    whole = pretrainers.call(
        rerun_iteration_at_the_end, f"{data_flags()} --save {tmp_path} --save-interval 2"
    )
    resumed = pretrainers.call(
        rerun_iteration_at_the_end, f"{data_flags()} --load {tmp_path} --ckpt-step 2"
    )
    assert resumed == whole > 2
