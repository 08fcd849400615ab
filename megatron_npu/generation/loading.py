"""Build the GPT that a checkpoint describes, with megatron.core alone, and load it."""

import dataclasses
import importlib
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from megatron_npu import compat
from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.checkpoints.weights import load_weights
from megatron_npu.errors import UnsupportedError
from megatron_npu.features.lora.models import is_adapter
from megatron_npu.features.script_settings import add_yarn
from megatron_npu.settings import architecture

_NOT_BUILT_HERE = (
    "heterogeneous_layers_config_encoded_json",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "spec",
    "squared_relu",
)
# These reach the model as arguments, and not through its config.
_NO_FIELDS = ("max_position_embeddings", "position_embedding_type", "num_experts")
_GLUS = ("swiglu", "quick_geglu")


def load_model(stored: StoredModel, dtype: torch.dtype) -> GPTModel:
    """Build and load this rank's part of a model, frozen and in evaluation mode.

    The layout is that of Megatron's current process groups, whichever layout saved the weights.
    """
    model = architecture.computed_by(stored.arguments)
    if stored.origin:
        architecture.require_release(model)
    config = _config(stored, model, dtype)
    if "yarn_beta_fast" in model:
        add_yarn(config, model)
    tensor_ranks = config.tensor_model_parallel_size
    padded_vocabulary = math.ceil(model["valid_vocab_size"] / tensor_ranks) * tensor_ranks
    stage = parallel_state.get_pipeline_model_parallel_rank()
    gpt = GPTModel(
        config,
        compat.decoder_block_spec(config, _uses_te_layers(stored), model["qk_l2_norm"]),
        padded_vocabulary,
        model["max_position_embeddings"],
        pre_process=stage == 0,
        post_process=stage == config.pipeline_model_parallel_size - 1,
        share_embeddings_and_output_weights=not model["untie_embeddings_and_output_weights"],
        position_embedding_type=model["position_embedding_type"],
        rotary_percent=model.get("rotary_percent", 1.0),
        rotary_base=model.get("rotary_base", 10000),
        rope_scaling=model.get("use_rope_scaling", False),
        rope_scaling_factor=model.get("rope_scaling_factor") or 8.0,
        seq_len_interpolation_factor=model.get("rotary_seq_len_interpolation_factor"),
    )
    gpt = gpt.cuda().requires_grad_(False).eval()
    for parameter in gpt.parameters():  # as Float16Module does; RoPE's frequencies stay in fp32
        parameter.data = parameter.data.to(dtype)
    load_weights([gpt], stored.base.folder, lambda key: not is_adapter(key))
    if stored.adapter:
        load_weights([gpt], stored.own.folder, is_adapter)
    return gpt


def expert_tensor_ranks(stored: StoredModel) -> int | None:
    """Return 1 for a model whose experts have biases, since Megatron does not split those."""
    model = architecture.computed_by(stored.arguments)
    return 1 if model["num_experts"] and model["add_bias_linear"] else None


def _uses_te_layers(stored: StoredModel) -> bool:
    """Whether to build the Transformer Engine kind of layers, which is Megatron's default."""
    return stored.own.args.get("transformer_impl") != "local"


def _config(
    stored: StoredModel, model: architecture.Architecture, dtype: torch.dtype
) -> TransformerConfig:
    """Translate the saved arguments. Before 0.17 no wheel has Megatron's own translation."""
    kind = MLATransformerConfig if model["multi_latent_attention"] else TransformerConfig
    fields = {field.name for field in dataclasses.fields(kind)}
    given = stored.arguments | model | (stored.adapter.settings if stored.adapter else {})
    given = {architecture.FIELD_NAMES.get(name, name): value for name, value in given.items()}
    if context := stored.arguments.get(
        "original_max_position_embeddings"
    ):  # its name before Megatron 0.14
        given["max_position_embeddings"] = context
    _refuse_what_would_be_dropped(model, fields)
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    per_stage, left_over = divmod(model["num_layers"], stages)
    uneven_layers = [per_stage + 1] * left_over + [per_stage] * (stages - left_over)
    settings = {
        name: value for name, value in given.items() if name in fields and value is not None
    }
    settings |= {
        "num_moe_experts": model["num_experts"],
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
        "moe_grouped_gemm": _uses_te_layers(stored),
        "moe_router_load_balancing_type": "sinkhorn" if model.get("sinkhorn") else "none",
        "mtp_num_layers": None,  # they serve training only
        "bias_activation_fusion": model.get("bias_gelu_fusion") or None,
        "gated_linear_unit": any(model[name] for name in _GLUS),
        "activation_func": _activation(model),
        "moe_router_dtype": "fp32" if stored.own.args.get("moe_router_dtype") else None,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": stages,
        "num_layer_list": uneven_layers if left_over else None,
        "perform_initialization": False,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }
    if model["multi_latent_attention"]:  # whose config has a rank by default
        settings["q_lora_rank"] = model["q_lora_rank"]
    return kind(**settings)


def _activation(model: architecture.Architecture) -> Callable[..., torch.Tensor]:
    if model["quick_geglu"]:
        return importlib.import_module("megatron.core.fusions.fused_bias_geglu").quick_gelu
    return F.silu if model["swiglu"] else F.gelu


def _refuse_what_would_be_dropped(model: architecture.Architecture, fields: set[str]) -> None:
    defaults = architecture.COMMON | architecture.EXPERTS | {"quantile_balancing": False}
    known = {*fields, *_NO_FIELDS, *_GLUS, *architecture.FIELD_NAMES, "qk_l2_norm"} - {
        *_NOT_BUILT_HERE
    }
    known |= {"untie_embeddings_and_output_weights", "bias_gelu_fusion"}
    lacking = [n for n in defaults.keys() - known if model.get(n, defaults[n]) != defaults[n]]
    if model["position_embedding_type"] == "mrope":
        lacking.append("position_embedding_type")
    if lacking:
        raise UnsupportedError(
            f"We cannot build a model with {lacking[0]}={model[lacking[0]]} on this Megatron. "
            "Build it yourself, and pass it to megatron_npu.generation.generate."
        )
