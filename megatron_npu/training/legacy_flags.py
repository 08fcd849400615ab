"""What --use-legacy-models implies, and the flags that only one kind of model honours."""

from typing import Any

from megatron.core.package_info import __version__ as release

from megatron_npu.checkpoints.formats.legacy import as_stock_computed
from megatron_npu.errors import CheckpointError, SetupError, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.patching.targets import is_installed
from megatron_npu.releases import Releases
from megatron_npu.settings import architecture, options

_IMPLIED = {"transformer_impl": "local", "ckpt_format": "torch"}
_CORE_HAS = {
    "moe_train_capacity_factor": "--moe-expert-capacity-factor",
    "expert_interval": "--moe-layer-freq",
    "noisy_gate_policy": "--moe-input-jitter-eps",
}
# Legacy's layers would ignore these.
_ONLY_IN_CORE = """activation_func_clamp_value attention_output_gate experimental_attention_variant
    glu_linear_offset multi_latent_attention no_rope_freq output_multiplier_scale post_norm
    qk_l2_norm qk_layernorm quick_geglu spec use_mup valid_vocab_size use_torch_fsdp2 use_fsdp1
    moe_expert_capacity_factor moe_layer_freq moe_router_enable_expert_bias moe_router_group_topk
    moe_router_score_function moe_router_topk_scaling_factor
    moe_shared_expert_intermediate_size"""


def check_legacy_flags(args: Any) -> None:
    if not getattr(args, "use_legacy_models", False):
        for name in filter(lambda name: options.value(args, name), _CORE_HAS):
            raise UnsupportedError(
                f"{options.OPTIONS[name].flag} is for --use-legacy-models. The nearest for a core "
                f"model is {_CORE_HAS[name]}."
            )
        return
    if not is_installed("megatron.legacy.model"):
        raise SetupError(
            "--use-legacy-models needs megatron.legacy, which no wheel has. Put a Megatron-LM "
            "checkout of 0.12 to 0.17 on PYTHONPATH, or turn your checkpoint into a core one with "
            "`megatron-npu convert`."
        )
    defaults = architecture.COMMON | architecture.EXPERTS
    asked = [
        "--" + name.replace("_", "-")
        for name in _ONLY_IN_CORE.split()
        if getattr(args, name, None) not in (None, False, defaults.get(name))
    ]
    if args.num_experts and args.moe_router_topk > 2:
        asked.append("--moe-router-topk above 2")
    if args.moe_router_pre_softmax and args.moe_router_topk > 1:
        asked.append("--moe-router-pre-softmax")
    args.moe_router_pre_softmax = args.moe_router_topk == 1  # as it is, and as Megatron demands
    interleaving = ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
    if release in Releases(since="0.13") and any(getattr(args, name) for name in interleaving):
        asked.append("virtual stages, from Megatron 0.13")
    if asked:
        raise UnsupportedError(f"Legacy models lack {', '.join(asked)}. Drop --use-legacy-models.")
    if any(getattr(args, name) != value for name, value in _IMPLIED.items()):
        notice("--use-legacy-models implies --transformer-impl local and --ckpt-format torch.")
        vars(args).update(_IMPLIED)


def refuse_what_stock_ignored(saved_args: Any, args: Any) -> None:
    """We honour flags that stock's legacy models take and ignore."""
    saved = getattr(saved_args, "__dict__", {})
    for name, value in as_stock_computed(saved).items():
        given = getattr(args, name, value)
        if given != value and given != [value]:
            raise CheckpointError(
                f"Stock Megatron trained this legacy checkpoint with {name}={value}, whatever its "
                f"flags said, and this run has {given}. Set it to {value}."
            )
