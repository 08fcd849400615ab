"""A tiny model of each family, with every tensor random and no setting at its default."""

import contextlib
import functools
import io
import signal
import tempfile
from pathlib import Path
from unittest import mock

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
    return publish(family, SETTINGS[family], Path(_FOLDER.name, family))


def publish(family, settings, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings, **tokens))
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and "bias" not in name and family != "gemma"
        parameter.data.normal_(float(is_gain), 0.15)
    model.save_pretrained(folder)
    corpus.tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def converted(family):
    return convert(published(family), Path(_FOLDER.name, f"{family}-megatron"))


def reference(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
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
    from megatron_npu.generation.loading import load_model
    from tests.harness import workload

    with workload.model_parallel(tp=tp), torch.no_grad():
        model = load_model(StoredModel(checkpoint), torch.float32)
        positions = torch.arange(24).repeat(2, 1).cuda()
        logits = model(TOKENS.cuda(), positions, None, runtime_gather_output=True)
    return logits[..., :VOCABULARY].cpu().numpy()


def assert_logits(actual, model):
    with torch.no_grad():
        torch.testing.assert_close(torch.as_tensor(actual), model(TOKENS).logits, atol=1e-4, rtol=0)
