"""A tiny model of each family, with every tensor random and no setting at its default."""

import contextlib
import copy
import functools
import io
import json
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from megatron_npu.cli.main import main
from tests.data import corpus

VOCABULARY = 331  # more than the tokenizer's, and no multiple of anything
ROTARY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 0.03,
    "rope_theta": 300.0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = {
    "llama": ROTARY | {"attention_bias": True, "rope_theta": 9000.0, "rope_scaling": LLAMA3},
    "qwen2": ROTARY | {"tie_word_embeddings": True},
    "qwen3": ROTARY | {"head_dim": 32},
    "qwen3_moe": ROTARY | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": ROTARY | {"num_local_experts": 4, "sliding_window": 7},
    "gemma": ROTARY | {"head_dim": 32},
    "bloom": {"hidden_size": 96, "n_layer": 2, "n_head": 6, "layer_norm_epsilon": 0.03},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "n_inner": 96}
    | {"layer_norm_epsilon": 0.03, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
YARN |= {"beta_fast": 4.0, "beta_slow": 0.5}
WINDOW = {"sliding_window": 7, "use_sliding_window": True}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 6}
GROUPS |= {"moe_intermediate_size": 16, "n_shared_experts": 2, "first_k_dense_replace": 1}
GROUPS |= {"routed_scaling_factor": 1.5}
MLA = ROTARY | GROUPS | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16}
MLA |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 32}
GEMMA = ROTARY | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 7}
GEMMA |= {"final_logit_softcapping": 2.0, "attention_bias": True}
# Those after a colon are variants of a family.
SETTINGS |= {
    "deepseek_v2": MLA
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
    | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v3": MLA | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v3:plain RoPE": MLA | {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1},
    "deepseek_v32": MLA
    | {"index_topk": 8, "index_n_heads": 32, "index_head_dim": 16}
    | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "qwen3_next": ROTARY
    | QWEN_MOE
    | {"head_dim": 32, "shared_expert_intermediate_size": 48, "full_attention_interval": 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 8},
    "kimi_k2": MLA | {"rope_scaling": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}},
    "glm": ROTARY | {"head_dim": 32},
    "glm4": ROTARY | {"head_dim": 32},
    "glm4_moe": ROTARY | GROUPS | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": ROTARY
    | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7}
    | {"swiglu_limit": 1.0, "rope_scaling": YARN | {"truncate": False}},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_local_base_freq": 20.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "mistral": ROTARY | {"sliding_window": 7, "head_dim": 32},
    "seed_oss": ROTARY
    | {"head_dim": 32, "attention_out_bias": True, "attention_dropout": 0, "residual_dropout": 0},
    "qwen2_moe": ROTARY
    | QWEN_MOE
    | WINDOW
    | {"shared_expert_intermediate_size": 48, "decoder_sparse_step": 2, "rope_scaling": YARN},
    "qwen2:long": ROTARY | WINDOW | {"max_window_layers": 1, "rope_scaling": YARN},
    "qwen3:long": ROTARY | {"head_dim": 32, "rope_scaling": YARN | {"attention_factor": 1.3}},
    "qwen3_moe:mixed": ROTARY | QWEN_MOE | WINDOW | {"mlp_only_layers": [0]},
}
# The first release that builds each, where 0.12 does not.
SINCE = dict.fromkeys(("gpt_oss", "gemma3_text", "qwen2:long", "qwen3:long"), "0.15")
SINCE |= {"kimi_k2": "0.14", "qwen2_moe": "0.16", "gemma2": "0.20"}
SINCE |= {"deepseek_v32": "0.19", "qwen3_next": "0.19"}
FIRST = ("llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma", "bloom", "gpt2")


def each(names=SETTINGS, quick=SETTINGS):
    """Parametrize by the families that this release builds. Only `quick` run in `make test`."""

    def marks(name):
        yield pytest.mark.releases(since=SINCE.get(name, "0.12"), reason="builds this family")
        if name not in quick:
            yield pytest.mark.exhaustive

    return pytest.mark.parametrize("family", [pytest.param(x, marks=[*marks(x)]) for x in names])


_FOLDER = tempfile.TemporaryDirectory(prefix="models")


def command(*words):
    """Return what it prints, or its message if it fails."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        mock.patch.object(signal, "signal"),
    ):
        status = main([*map(str, words)])
    return (errors if status else output).getvalue()


def convert(source, destination, *flags):
    assert command("convert", source, destination, *flags).startswith("Wrote")
    return destination


@functools.cache
def published(family):
    return publish(family.partition(":")[0], SETTINGS[family], _folder_of(family))


def _folder_of(name):
    return Path(_FOLDER.name, name.replace(":", "-").replace(" ", "-"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def publish(family, settings, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    torch.manual_seed(0)
    kind = "deepseek_v3" if family == "kimi_k2" else family
    config = AutoConfig.for_model(kind, **copy.deepcopy(settings) | tokens)
    model = AutoModelForCausalLM.from_config(config)
    biases = [(name, x) for name, x in model.named_buffers() if "correction_bias" in name]
    for name, parameter in (*model.named_parameters(), *biases):
        is_gain = parameter.dim() == 1 and "bias" not in name and "gemma" not in family
        is_gain &= family != "qwen3_next" or name.endswith("linear_attn.norm.weight")
        # The delta net's state then lasts over several chunks.
        parameter.data.normal_(-4 if name.endswith("A_log") else float(is_gain), 0.15)
    model.save_pretrained(folder)
    corpus.tokenizer().save_pretrained(folder)
    edit_config(folder, model_type=family)
    return folder


@functools.cache
def converted(family):
    return convert(published(family), _folder_of(f"{family}-megatron"))


def reference(folder):
    from transformers import AutoModelForCausalLM, DeepseekV3Config

    config, _ = DeepseekV3Config.get_config_dict(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # for soft caps and sinks
    if config["model_type"] == "kimi_k2":
        options["config"] = DeepseekV3Config.from_dict(config | {"model_type": "deepseek_v3"})
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    return model.eval().requires_grad_(False)


def tensors_in(folder):
    from safetensors.torch import load_file

    return {k: x for path in Path(folder).glob("*.safetensors") for k, x in load_file(path).items()}


def assert_same_bits(folder, expected):
    actual, expected = tensors_in(folder), tensors_in(expected)
    assert actual.keys() == expected.keys()
    assert all(
        x.dtype == expected[k].dtype and torch.equal(x, expected[k]) for k, x in actual.items()
    )


TOKENS = torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))


def our_logits(checkpoint, tp=1):
    from megatron_npu.checkpoints.model import StoredModel
    from megatron_npu.generation.loading import expert_tensor_ranks, load_model
    from tests.harness import workload

    stored = StoredModel(checkpoint)
    with workload.model_parallel(tp=tp, etp=expert_tensor_ranks(stored)), torch.no_grad():
        model = load_model(stored, torch.float32)
        positions = torch.arange(24).repeat(2, 1).cuda()
        logits = model(TOKENS.cuda(), positions, None, runtime_gather_output=True)
    return logits[..., :VOCABULARY].cpu().numpy()


def assert_logits(actual, model):
    with torch.no_grad():
        torch.testing.assert_close(torch.as_tensor(actual), model(TOKENS).logits, atol=1e-4, rtol=0)
