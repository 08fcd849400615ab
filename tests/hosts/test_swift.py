"""ms-swift's own command lines on the emulator, against Transformers and PEFT."""

import copy
import functools
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

from tests.data import corpus
from tests.hosts import harness
from tests.hosts.harness import ANSWERS, QUESTIONS, WORSE_ANSWERS, published
from tests.skips import needs_emulator, needs_hosts

pytestmark = [needs_hosts, needs_emulator, pytest.mark.exhaustive]

COMMON = f"""--template chatml --dataset chat.jsonl --check_model false --use_hf true
    --micro_batch_size 2 --global_batch_size 8 --train_iters {harness.STEPS} --logging_steps 1
    --max_length 256 --dataloader_num_workers 0 --dataloader_persistent_workers false
    --lr {harness.RATE} --lr_decay_style constant --weight_decay 0 --add_version false"""
LORA = "--tuner_type lora --lora_dropout 0 --save_steps 1 --merge_lora false"
SCALE = 32 / 8  # ms-swift's default alpha and rank
TP = "--tensor_model_parallel_size 2 --sequence_parallel true"
EP = "--expert_model_parallel_size 2"
FIXED_BIAS = '--megatron_extra_kwargs {"moe_router_bias_update_rate":0}'  # as in Transformers


def run(folder, family, flags="", ranks=1, command="sft", output="out"):
    """Return the loss and the gradient norm that ms-swift logs at each step."""
    pairs = zip(QUESTIONS, ANSWERS, strict=True)
    records = [{"messages": harness.messages(*pair)} for pair in pairs]
    for record, worse in zip(records, WORSE_ANSWERS, strict=True):
        record |= {"rejected_response": worse} if command == "rlhf" else {}
    (folder / "chat.jsonl").write_text(corpus.json_lines(records))
    model = "--model", published(family), "--model_type", family, "--output_dir", output
    words = f"{COMMON} {flags}".split()
    harness.launch("megatron", command, *model, *words, cwd=folder, ranks=ranks)
    lines = map(json.loads, (folder / output / "logging.jsonl").read_text().splitlines())
    return [(line["loss"], line["grad_norm"]) for line in lines if "loss" in line]


def chatml(answers):
    encode = functools.partial(corpus.tokenizer().encode, add_special_tokens=False)
    prompt = "<s><|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    pairs = zip(QUESTIONS, answers, strict=True)
    return [(encode(prompt.format(asked)), encode(f"{said}<|im_end|>\n")) for asked, said in pairs]


def fine_tune(model):
    return harness.train(model, functools.partial(harness.token_mean_loss, samples=chatml(ANSWERS)))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("qwen3", TP, id="TP"),
        pytest.param("qwen3", "--context_parallel_size 2", id="CP"),
        pytest.param(
            "qwen3", "--context_parallel_size 2 --apply_rope_fusion true", id="fused RoPE"
        ),
        pytest.param("qwen3_moe", "--pipeline_model_parallel_size 2", id="PP"),
        pytest.param("deepseek_v3", f"{EP} {FIXED_BIAS}", id="DeepSeek"),
    ],
)
def test_full_fine_tuning_on_two_ranks_exports_what_transformers_trains(tmp_path, family, flags):
    history = run(tmp_path, family, flags, ranks=2)
    start, trained = harness.load(published(family)), harness.load(published(family))
    harness.assert_same_history(history, fine_tune(trained))
    exported = harness.load(tmp_path / "out/checkpoint-3")
    harness.assert_same_training(exported, trained, start, chatml(ANSWERS))


def test_experts_are_saved_resumed_and_exported(tmp_path):
    history = run(tmp_path, "qwen3_moe", f"{EP} --save_steps 1", ranks=2)
    start, trained = harness.load(published("qwen3_moe")), harness.load(published("qwen3_moe"))
    harness.assert_same_history(history, fine_tune(trained))

    flags = f"{EP} --mcore_model out/checkpoint-1 --finetune false --save_safetensors false"
    resumed = run(tmp_path, "qwen3_moe", flags, ranks=2, output="again")
    assert torch.allclose(torch.tensor(resumed), torch.tensor(history[1:]), rtol=1e-3)

    export = "export --mcore_model again/checkpoint-3 --output_dir exported --to_hf true"
    harness.launch("megatron", *export.split(), cwd=tmp_path)
    exported = harness.load(tmp_path / "exported")
    harness.assert_same_training(exported, trained, start, chatml(ANSWERS))


def test_lora_trains_every_linear_layer_as_peft_does(tmp_path):
    from peft import PeftModel

    history = run(tmp_path, "qwen3", f"{LORA} {TP}", ranks=2)
    # The first step leaves each A as it was, since B starts at zero.
    first = tmp_path / "out/checkpoint-1"
    model = PeftModel.from_pretrained(harness.load(published("qwen3")), first, is_trainable=True)
    assert {"o_proj", "down_proj"} <= model.peft_config["default"].target_modules
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.zeros_(parameter)
    for layer in model.base_model.model.model.layers:  # Megatron fuses these, so they share an A
        attention = layer.self_attn
        attention.k_proj.lora_A = attention.v_proj.lora_A = attention.q_proj.lora_A
        layer.mlp.up_proj.lora_A = layer.mlp.gate_proj.lora_A
    harness.assert_same_history(history, fine_tune(model))


class LowRank(nn.Module):
    """W + scale B A. PEFT cannot load an adapter for each expert into Transformers' fused ones."""

    def __init__(self, a, weight):
        super().__init__()
        self.a, self.b = a, nn.Parameter(torch.zeros(*weight.shape[:-1], a.shape[-2]))

    def forward(self, weight):
        return weight + SCALE * self.b @ self.a


@pytest.mark.parametrize("layout", [EP, TP], ids=["EP", "TP"])
def test_lora_pairs_each_expert_with_its_own_adapter(tmp_path, layout):
    history = run(tmp_path, "qwen3_moe", f"{LORA} {layout}", ranks=2)
    saved = load_file(tmp_path / "out/checkpoint-1/adapter_model.safetensors")
    model = harness.load(published("qwen3_moe")).requires_grad_(False)

    def adapt(module, name, a):
        parametrize.register_parametrization(module, name, LowRank(a, getattr(module, name)))

    def first_a(index, path):
        return saved[f"base_model.model.model.layers.{index}.{path}.lora_A.weight"].float()

    for index, layer in enumerate(model.model.layers):
        shared = nn.Parameter(first_a(index, "self_attn.q_proj"))
        for name in ("q_proj", "k_proj", "v_proj"):
            adapt(getattr(layer.self_attn, name), "weight", shared)
        adapt(layer.self_attn.o_proj, "weight", nn.Parameter(first_a(index, "self_attn.o_proj")))
        for fused, name in (("gate_up_proj", "gate_proj"), ("down_proj", "down_proj")):
            factors = [first_a(index, f"mlp.experts.{expert}.{name}") for expert in range(4)]
            adapt(layer.mlp.experts, fused, nn.Parameter(torch.stack(factors)))
    harness.assert_same_history(history, fine_tune(model))


def test_lora_trains_the_same_with_overlapped_shared_experts(tmp_path):
    flags = f"{LORA} {TP} {EP} {FIXED_BIAS} --save_steps 9 --moe_shared_expert_overlap"
    plain, overlapped = (
        run(tmp_path, "deepseek_v3", f"{flags} {each}", ranks=2, output=each)
        for each in ("false", "true")
    )
    harness.assert_same_history(overlapped, plain)


def test_dpo_follows_its_formula(tmp_path):
    beta = 0.005
    history = run(tmp_path, "qwen3", f"--rlhf_type dpo --beta {beta}", command="rlhf")
    pairs = list(zip(chatml(ANSWERS), chatml(WORSE_ANSWERS), strict=True))

    def preferences(model):
        likelihood = functools.partial(harness.log_likelihood, model)
        return torch.stack([likelihood(*good) - likelihood(*bad) for good, bad in pairs])

    model = harness.load(published("qwen3"))
    before = preferences(copy.deepcopy(model)).detach()
    expected = harness.train(
        model, lambda model: -functional.logsigmoid(beta * (preferences(model) - before)).mean()
    )
    assert expected[-1][0] < 0.95 * expected[0][0]
    harness.assert_same_history(history, expected)
