"""Each family's gradients, generation and files, with Transformers as the oracle."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from megatron_npu.checkpoints.huggingface import folders
from megatron_npu.checkpoints.huggingface.configs import arguments_of, config_of
from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.errors import UnsupportedError
from megatron_npu.generation import generate
from megatron_npu.generation.loading import load_model
from tests.checkpoints import families
from tests.checkpoints.families import (
    SETTINGS,
    SINCE,
    TOKENS,
    assert_logits,
    assert_same_bits,
    convert,
    converted,
    edit_config,
    our_logits,
    published,
    reference,
    tensors_in,
)
from tests.skips import release_in
from tests.support import Calls


def norm_of_the_gradients(model):
    grads = [p.grad.double().cpu() for p in model.parameters() if p.grad is not None]
    return torch.stack([grad.norm() for grad in grads]).norm().item()


@families.each(quick=("deepseek_v3", "gpt_oss", "gemma2"))
def test_one_rank_trains_and_generates_as_transformers_does(model_parallel, family):
    theirs = reference(published(family))
    prompt = TOKENS[:1, :12]
    expected = theirs.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)
    loss = F.cross_entropy(theirs.requires_grad_()(TOKENS[:, :-1]).logits.mT, TOKENS[:, 1:])
    loss.backward()

    ours = load_model(StoredModel(converted(family)), torch.float32)
    assert generate(ours, prompt[0].tolist(), max_new_tokens=4)[-4:] == expected[0, 12:].tolist()
    tokens, positions = TOKENS.cuda(), torch.arange(23).repeat(2, 1).cuda()
    own_loss = ours.requires_grad_()(tokens[:, :-1], positions, None, labels=tokens[:, 1:]).mean()
    own_loss.backward()
    assert own_loss.item() == pytest.approx(loss.item(), abs=1e-4)
    assert norm_of_the_gradients(ours) == pytest.approx(norm_of_the_gradients(theirs), rel=1e-4)


@pytest.mark.releases(before="0.20", reason="builds them all")
def test_a_release_that_cannot_build_a_family_names_one_that_can(model_parallel):
    for family in (name for name, since in SINCE.items() if release_in(before=since)):
        with pytest.raises(UnsupportedError, match=f"needs Megatron {SINCE[family]}"):
            load_model(StoredModel(converted(family)), torch.float32)


@pytest.mark.host
@pytest.mark.newest
@families.each([name for name in SETTINGS if name not in families.FIRST], quick=["glm4_moe"])
def test_a_config_that_we_write_computes_the_same(tmp_path, family):
    """As for a model that was trained from scratch, and has no config of its own."""
    config = config_of(StoredModel(converted(family)).arguments | {"hidden_dropout": 0.0}, None)
    folder = shutil.copytree(published(family), tmp_path / "written")
    (folder / "config.json").write_text(json.dumps(config))
    assert_logits(reference(folder)(TOKENS).logits, reference(published(family)))


def with_tensors(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file(
        {name: x.contiguous().clone() for name, x in tensors.items()}, folder / "model.safetensors"
    )
    edit_config(folder, **config)
    return folder


def in_fp8(weight, block):
    """Return the numbers, their scales, and in bf16 what they stand for, block by block."""
    numbers, meant = weight.to(torch.float8_e4m3fn), weight.bfloat16()
    scales = torch.empty(
        *(-(-size // step) for size, step in zip(weight.shape, block, strict=True))
    )
    for row, column in torch.ones_like(scales).nonzero().tolist():
        at = tuple(slice(i * n, (i + 1) * n) for i, n in zip((row, column), block, strict=True))
        scales[row, column] = scale = weight[at].abs().max() / 448
        numbers[at] = (weight[at] / scale).to(numbers.dtype)
        meant[at] = (numbers[at].float() * scale).bfloat16()
    return numbers, scales, meant


@pytest.mark.newest
def test_fp8_blocks_are_dequantized(ranks, tmp_path, notices):
    source, block = published("deepseek_v3"), [24, 20]  # which divide few of the sizes
    plain = tensors_in(source)
    stored = dict(plain)
    for name in (name for name in stored.copy() if "_proj" in name):
        stored[name], stored[f"{name}_scale_inv"], plain[name] = in_fp8(plain[name], block)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    quantized = with_tensors(source, tmp_path / "fp8", stored, quantization_config=settings)
    expected = with_tensors(source, tmp_path / "plain", plain)

    back = convert(convert(quantized, tmp_path / "ours"), tmp_path / "back")
    assert any("fp8 weights" in notice and "bf16" in notice for notice in notices())
    assert_same_bits(back, expected)
    assert "quantization_config" not in (back / "config.json").read_text()
    assert_logits(ranks(2).call(our_logits, quantized, 2), reference(expected))


@pytest.mark.newest
def test_mxfp4_experts_are_dequantized(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = published("gpt_oss")
    plain = tensors_in(source)
    stored = dict(plain)
    for name in (name for name in plain if name.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = stored.pop(name).shape
        numbers = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, numbers.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": numbers, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(numbers, scales).cpu()
    settings = {"quant_method": "mxfp4"}
    quantized = with_tensors(source, tmp_path / "mx", stored, quantization_config=settings)
    expected = with_tensors(source, tmp_path / "plain", plain)
    assert_same_bits(convert(convert(quantized, tmp_path / "ours"), tmp_path / "back"), expected)
    assert_logits(our_logits(quantized), reference(expected))


@pytest.mark.host
@pytest.mark.newest
def test_the_text_model_of_a_multimodal_gemma(tmp_path, notices):
    source = published("gemma3_text")
    tensors = {f"language_model.{name}": x for name, x in tensors_in(source).items()}
    whole = with_tensors(source, tmp_path / "whole", tensors | {"vision_tower.w": torch.ones(2)})
    text = json.loads((source / "config.json").read_text())
    config = {"model_type": "gemma3", "text_config": text, "vision_config": {}}
    (whole / "config.json").write_text(json.dumps(config))
    back = convert(convert(whole, tmp_path / "ours"), tmp_path / "back")
    assert any("Only the text model" in notice for notice in notices())
    assert_same_bits(back, source)
    assert_logits(reference(back)(TOKENS).logits, reference(source))


def bytes_read(folder, layout):
    from tests.harness import workload

    read, sizes = folders.Source.read, []

    def counting(*args):
        sizes.append((tensor := read(*args)).nbytes)
        return tensor

    with workload.model_parallel(**layout), pytest.MonkeyPatch.context() as patch:
        stored = StoredModel(folder)
        patch.setattr(folders.Source, "read", counting)
        load_model(stored, torch.float32)
    return sum(sizes)


@pytest.mark.host
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
def test_each_rank_reads_only_its_part(ranks, layout):
    whole = sum(x.nbytes for x in tensors_in(published("qwen3_moe")).values())
    for size in ranks(2).call_all(bytes_read, published("qwen3_moe"), layout):
        assert 0.49 * whole < size < 0.51 * whole


@pytest.mark.npu
def test_gemmas_mlp_is_one_kernel(model_parallel):
    model = load_model(StoredModel(converted("gemma")), torch.float32).requires_grad_()
    with Calls() as calls:
        model(TOKENS.cuda(), None, None).sum().backward()
    assert {"npu_geglu", "npu_geglu_grad"} <= calls.npu


@pytest.mark.host
@pytest.mark.newest
def test_a_models_own_code_travels_with_its_export(tmp_path):
    folder = shutil.copytree(published("kimi_k2"), tmp_path / "kimi")
    edit_config(folder, auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text("raise SystemExit")
    back = convert(convert(folder, tmp_path / "ours"), tmp_path / "back")
    assert (back / "own.py").read_text() == "raise SystemExit"


@pytest.mark.host
@pytest.mark.newest
def test_a_key_is_refused_if_and_only_if_it_may_change_the_maths():
    config = json.loads((published("qwen3_moe") / "config.json").read_text())
    inert = {"layer_types": ["full_attention"] * 2, "use_qk_norm": True, "output_attentions": True}
    assert arguments_of(config | inert) == arguments_of(config)
    for key, value in {"is_causal": False, "output_multiplier_scale": 2, "qk_clip": 9}.items():
        with pytest.raises(UnsupportedError, match=key):
            arguments_of(config | {key: value})
