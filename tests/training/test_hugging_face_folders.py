"""Each family trains straight from its Hugging Face folder, in each layout, and goes back."""

import copy
import functools
import shutil
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from packaging.version import Version

from megatron_npu.checkpoints import saved_arguments
from tests.checkpoints import families
from tests.checkpoints.families import (
    SETTINGS,
    assert_logits,
    assert_same_bits,
    convert,
    converted,
    our_logits,
    publish,
    published,
    reference,
    tensors_in,
)
from tests.checkpoints.test_families import norm_of_the_gradients, with_tensors
from tests.data import corpus
from tests.harness.pretraining import printed_and_weights
from tests.skips import needs_training, release_in
from tests.training.runs import RUN, observe, under_each_script
from tests.training.scripts import STYLES
from tests.training.test_converted_models import LORA, with_peft

pytestmark = needs_training

GROUPED = "--moe-grouped-gemm" * release_in(since="0.16")  # before which it needs bf16
LAYOUTS = {
    "TP": "--tensor-model-parallel-size 2 --sequence-parallel",
    "PP": "--pipeline-model-parallel-size 2",
    "EP": f"--expert-model-parallel-size 2 {GROUPED} --moe-token-dispatcher-type alltoall",
}
LATER = [name for name in SETTINGS if name not in families.FIRST]


def has_experts(family):
    return any("experts" in field for field in SETTINGS[family])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One document, so that each sample is the same tokens. Return its flags, and those tokens."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix = tmp_path_factory.mktemp("data") / "text"
    tokens = families.TOKENS.flatten()[:32] % 313  # which is Qwen2's padding, and has no loss
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    builder.add_document(tokens, [32])
    builder.finalize(f"{prefix}.idx")
    return f"--data-path {prefix} --use-checkpoint-args", torch.cat([tokens, tokens[:1]])[None]


def flags_of(family, layout):
    is_biased = family == "gpt_oss" and layout == "TP"  # Megatron splits no experts with biases
    return LAYOUTS[layout] + " --expert-tensor-parallel-size 1" * is_biased


def check_a_step(pool, data, folder, flags, script=None):
    (data_flags, tokens), theirs = data, reference(folder).requires_grad_()
    loss = F.cross_entropy(theirs(tokens[:, :-1]).logits.mT, tokens[:, 1:])
    loss.backward()
    outcome = observe(pool, f"{data_flags} {flags}", script=script)
    assert outcome.logged() == pytest.approx([loss.item()], abs=1e-4)
    assert outcome.grad_norms == pytest.approx([norm_of_the_gradients(theirs)], rel=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@families.each(LATER, quick=["deepseek_v3"])
@pytest.mark.variations("deepseek_v3-PP")
def test_the_loss_and_the_gradient_are_transformers(pretrainers, data, tmp_path, family, layout):
    flags = flags_of(family, layout)
    if layout == "EP" and not has_experts(family):
        flags = "--context-parallel-size 2"
    flags += f" --load {published(family)} --lr 0 --moe-router-bias-update-rate 0"
    flags += f" --save {tmp_path} --save-interval 1 --enable-mg2hf-convert"
    check_a_step(pretrainers, data, published(family), flags)
    assert_same_bits(tmp_path / "mg2hf_iteration1", published(family))


@pytest.mark.exhaustive
@under_each_script
@pytest.mark.parametrize("impl", ["transformer_engine", "local"])
@families.each(["deepseek_v3", "gpt_oss", "gemma3_text", "qwen2_moe", "glm4"])
def test_from_a_converted_checkpoint(pretrainers, data, family, impl, script):
    flags = f"--load {converted(family)} --transformer-impl {impl} {flags_of(family, 'TP')}"
    check_a_step(pretrainers, data, published(family), flags, script)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["--use-torch-fsdp2", "--ckpt-format torch"])
def test_other_formats_start_from_a_folder_and_export(pretrainers, data, tmp_path, flags):
    flags += f" --pretrained-checkpoint {published('mistral')} --lr 0 --enable-hf2mg-convert"
    flags += f" --load {tmp_path}/run --save {tmp_path}/run --save-interval 1"
    flags += f" --enable-mg2hf-convert --hf-save-dir {tmp_path}/exports"
    check_a_step(pretrainers, data, published("mistral"), flags)
    assert_same_bits(tmp_path / "exports/mg2hf_iteration1", published("mistral"))


DENSE_BESIDE_EXPERTS = ("deepseek_v2", "deepseek_v3", "glm4_moe")


@families.each(LATER, quick=["gpt_oss"])
def test_its_adapters_load_in_peft(pretrainers, data, tmp_path, notices, family):
    targets = LORA.replace("--lora-r 8", "")
    if "kv_lora_rank" in SETTINGS[family]:
        queries = "q_down_proj linear_q_up_proj" if SETTINGS[family]["q_lora_rank"] else "q_proj"
        targets = targets.replace("qkv", f"kv_down_proj linear_kv_up_proj linear_{queries}")
    if family == "deepseek_v32":  # which absorbs this weight
        targets = targets.replace("linear_kv_up_proj", "")
    flags = f"{data[0]} --load {published(family)} {targets} --lora-r 4 {flags_of(family, 'TP')}"
    flags += f" --train-iters 2 --save {tmp_path}/run --save-interval 2 {GROUPED}"
    assert not observe(pretrainers, flags).error
    logits = our_logits(tmp_path / "run")
    assert abs(logits - our_logits(published(family))).max() > 0.05
    adapter = convert(tmp_path / "run", tmp_path / "a")
    is_at_risk = family.partition(":")[0] in DENSE_BESIDE_EXPERTS or family == "qwen3_moe:mixed"
    if is_at_risk:
        assert any("PEFT 0.22 or later" in notice for notice in notices())
    if not is_at_risk or Version(version("peft")) >= Version("0.22"):
        assert_logits(logits, with_peft(published(family), adapter))
    assert_logits(logits, reference(convert(tmp_path / "run", tmp_path / "merged", "--merge")))


@pytest.mark.host
@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
@pytest.mark.variations("torch_dist")
def test_an_adapter_resumes_although_a_stage_has_none(pretrainers, data, tmp_path, kind):
    flags = f"{data[0]} --pretrained-checkpoint {published('deepseek_v3')} {LAYOUTS['PP']} --bf16"
    flags += " --lora-target-modules shared_experts.linear_fc1 --use-distributed-optimizer"
    flags += f" --load {tmp_path} --save {tmp_path} --save-interval 1 --ckpt-format {kind}"
    whole = observe(pretrainers, f"{flags} --train-iters 3")
    if kind == "torch_dist" and release_in(before="0.14"):
        assert "Pass --ckpt-format torch" in whole.notices
    else:
        resumed = observe(pretrainers, f"{flags} --train-iters 3 --ckpt-step 1")
        assert len(whole.grad_norms) == 3
        assert resumed.grad_norms == whole.grad_norms[1:]


@pytest.mark.host
def test_a_run_that_ends_early_exports_and_keeps_a_typed_default(pretrainers, data, tmp_path):
    flags = f"{data[0]} --load {published('mistral')} --lr 0 --hidden-dropout 0.1 --train-iters 2"
    flags += f" --exit-interval 1 --save {tmp_path} --save-interval 9 --enable-mg2hf-convert"
    pretrainers.call(exits_well, flags)
    assert_same_bits(tmp_path / "mg2hf_iteration1", published("mistral"))
    saved = saved_arguments.latest_in(tmp_path)
    assert (saved["hidden_dropout"], saved["attention_dropout"]) == (0.1, 0)


def exits_well(flags):
    with pytest.raises(SystemExit) as stop:
        printed_and_weights(flags, small=RUN)
    assert not stop.value.code


def with_a_prediction_layer(family, folder, has_copies=True):
    """Return a model of three layers, and one in which the third is the MTP layer."""
    three = publish(family, SETTINGS[family] | {"num_hidden_layers": 3}, folder / "three")
    tensors = tensors_in(three)
    own = {f"{name}.weight": 1 + 0.1 * torch.randn(64) for name in ("enorm", "hnorm")}
    own["shared_head.norm.weight"] = 1 + 0.1 * torch.randn(64)
    own["eh_proj.weight"] = 0.1 * torch.randn(64, 128)
    if has_copies:
        own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        own["shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.2.{name}": x for name, x in own.items()}
    sizes = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    return reference(three), own, with_tensors(three, folder / "mtp", tensors, **sizes)


def prediction_loss(three, own, tokens):
    """As DeepSeek-V3's report defines it, on Transformers' decoder layers."""
    body, norm = three.model, functools.partial(F.rms_norm, normalized_shape=(64,), eps=0.03)
    layers, final_norm = body.layers, body.norm
    body.layers, body.norm = layers[:2], final_norm
    hidden = body(tokens[:, :-2], use_cache=False).last_hidden_state
    following = norm(body.embed_tokens(tokens[:, 1:-1]), weight=own["enorm.weight"])
    joined = torch.cat([following, norm(hidden, weight=own["hnorm.weight"])], dim=2)
    body.layers, body.norm = layers[2:], torch.nn.Identity()
    hidden = body(inputs_embeds=joined @ own["eh_proj.weight"].t(), use_cache=False)[0]
    logits = three.lm_head(norm(hidden, weight=own["shared_head.norm.weight"]))
    return F.cross_entropy(logits.mT, tokens[:, 2:]).item()


@pytest.mark.parametrize(
    ("family", "layout"),
    [("glm4_moe", "PP"), pytest.param("deepseek_v3", "EP", marks=pytest.mark.exhaustive)],
)
def test_the_prediction_layer_trains_and_goes_back(pretrainers, data, tmp_path, family, layout):
    three, own, folder = with_a_prediction_layer(family, tmp_path, has_copies=layout == "EP")
    assert_same_bits(convert(convert(folder, tmp_path / "ours"), tmp_path / "back"), folder)
    flags = f"{data[0]} {LAYOUTS[layout]} --lr 0 --moe-router-bias-update-rate 0"
    for number, source in enumerate((folder, tmp_path / "ours")):
        saved = tmp_path / f"run{number}"
        outcome = observe(pretrainers, f"{flags} --load {source} --save {saved} --save-interval 1")
        expected = prediction_loss(copy.deepcopy(three), own, data[1])
        assert outcome.logged("mtp_1 loss") == pytest.approx([expected], abs=1e-4)
        assert_same_bits(convert(saved, tmp_path / f"back{number}"), folder)


@pytest.mark.host
def test_a_config_may_name_a_prediction_layer_that_has_no_weights(tmp_path, notices):
    assert '_layers": 1' in (published("glm4_moe") / "config.json").read_text()
    convert(published("glm4_moe"), tmp_path / "ours")
    assert any("no weights for its 1 MTP layers" in notice for notice in notices())


@pytest.mark.host
def test_a_run_that_would_misread_a_folder_or_fail_to_export_is_refused(pretrainers, data):
    folder = published("mistral")
    cases = {
        f"--load {folder} --save {folder} --save-interval 1": "holds a Hugging Face model",
        f"--load {folder} --ffn-hidden-size 64": "linear_fc2.weight of the shape [64, 64]",
        f"--load {folder} --enable-mg2hf-convert": "needs --save",
        f"--load {folder} --enable-mg2hf-convert --save x --save-interval 1 "
        "--output-multiplier-scale 2": "lacks output_multiplier_scale",
    }
    for flags, message in cases.items():
        assert message in observe(pretrainers, f"{data[0]} {flags}").error


@pytest.mark.host
def test_a_run_with_the_models_own_flags_hides_the_padding_too(pretrainers, data, tmp_path):
    folder = shutil.copytree(published("mistral"), tmp_path / "model")
    flags = f"{STYLES['llama']} --num-layers 2 --hidden-size 64 --num-attention-heads 4"
    flags += " --ffn-hidden-size 96 --kv-channels 32 --sliding-window 6 --rotary-base 300"
    flags += " --norm-epsilon 0.03 --max-position-embeddings 128 --hidden-dropout 0"
    flags += " --attention-dropout 0 --tokenizer-type PretrainedFromHF --lr 0"
    flags += f" --tokenizer-name-or-path {folder} --load {folder} --enable-hf2mg-convert"
    own = data[0].removesuffix("--use-checkpoint-args"), data[1]
    check_a_step(pretrainers, own, folder, f"{flags} --save {tmp_path}/run --save-interval 1")
    (folder / "model.safetensors").unlink()
    assert "no weights" in observe(pretrainers, f"{data[0]} --load {folder}").error
    shutil.rmtree(folder)  # the run has its own copy of the tokenizer
    assert_same_bits(convert(tmp_path / "run", tmp_path / "back"), published("mistral"))


@pytest.mark.exhaustive
def test_the_routers_bias_stays_in_fp32(pretrainers, data, tmp_path):
    flags = f"{data[0]} --load {published('glm4_moe')} --bf16 --moe-router-bias-update-rate 0"
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    biases = [x for key, x in observe(pretrainers, flags).buffers.items() if "expert_bias" in key]
    assert biases == [tensors_in(published("glm4_moe"))[name].tolist()]


@pytest.mark.host
@pytest.mark.exhaustive
@families.each(["gemma3_text"])
def test_an_adapter_fits_the_multimodal_model_that_it_came_from(
    pretrainers, data, tmp_path, family
):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = reference(published(family))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder := tmp_path / "whole")
    corpus.tokenizer().save_pretrained(folder)
    flags = f"{data[0]} --load {folder} {LORA} --train-iters 2 --save {tmp_path}/run"
    assert not observe(pretrainers, f"{flags} --save-interval 2").error
    adapted = with_peft(folder, convert(tmp_path / "run", tmp_path / "adapter"))
    capped = 2 * (adapted(families.TOKENS).logits / 2).tanh()  # which that class leaves out
    torch.testing.assert_close(
        torch.as_tensor(our_logits(tmp_path / "run")), capped, atol=1e-4, rtol=0
    )
