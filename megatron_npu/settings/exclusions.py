"""The table of features that exclude each other.

A row names settings as Megatron's arguments and configs do, and a test checks each name against
Megatron's. A setting that the installed release lacks counts as off.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_npu import compat
from megatron_npu.errors import MegatronNpuError, OptionError, UnsupportedError
from megatron_npu.settings import options
from megatron_npu.settings.options.option import flag_of


class Setting:
    """Is on if `when` holds for the values of `names`, in a release that lacks `unless`.

    `called` is how a message names it, with `{}` for its value.
    """

    def __init__(
        self,
        *names: str,
        when: Callable[..., Any] = bool,
        called: str | None = None,
        unless: compat.Trait | None = None,
    ) -> None:
        self.names, self._when, self._unless = names, when, unless
        self._called = flag_of(names[0]) if called is None else called

    def found_in(self, *sources: object) -> str | None:
        """Return what to call this setting if one of the sources has it on."""
        for source in sources:
            values = [options.get(source, name) for name in self.names]
            if None not in values and self._when(*values) and not self._unless:
                return self._called.format(*values)
        return None


def _flags(*names: str) -> list[Setting]:
    return [Setting(name) for name in names]


def _fields(*names: str) -> list[Setting]:
    """For settings that code gives as often as a command line does."""
    return [Setting(name, called=name) for name in names]


def _above(name: str, limit: int, called: str, unless: compat.Trait | None = None) -> Setting:
    return Setting(name, when=lambda value: value > limit, called=called, unless=unless)


def _other_than(name: str, *usual: object, called: str | None = None) -> Setting:
    return Setting(name, when=lambda value: value not in usual, called=called)


@dataclass(frozen=True)
class Exclusion:
    """If one of `feature` is on, none of `excluded` may be. With no feature, it always holds."""

    feature: Sequence[Setting]
    excluded: Sequence[Setting]
    message: str  # with {} for the excluded settings that are on
    separator: str = ", "
    error: type[MegatronNpuError] = UnsupportedError

    def problems(self, *sources: object) -> Iterator[MegatronNpuError]:
        if self.feature and not any(setting.found_in(*sources) for setting in self.feature):
            return
        names = [setting.found_in(*sources) for setting in self.excluded]
        if found := [name for name in dict.fromkeys(names) if name]:
            yield self.error(self.message.format(self.separator.join(found)))

    def enforce(self, *sources: object) -> None:
        if problem := next(self.problems(*sources), None):
            raise problem


_FSDP = _flags("use_torch_fsdp2", "use_fsdp1")
_BESIDE_FSDP = Exclusion(
    _FSDP,
    [
        Setting(
            "tensor_model_parallel_size",
            "use_fsdp1",
            when=lambda ranks, settings: ranks > 1,
            called="tensor parallelism under FSDP1 (FSDP2 allows it)",
        ),
        Setting(
            "expert_tensor_parallel_size",
            "tensor_model_parallel_size",
            when=lambda experts, others: experts != others,
            called="a tensor-parallel size of the experts' own",
        ),
        _above("pipeline_model_parallel_size", 1, "pipeline parallelism"),
        _above("expert_model_parallel_size", 1, "expert parallelism"),
        Setting("use_distributed_optimizer", called="the distributed optimizer"),
        Setting("fp16", called="fp16"),
        Setting("lora_target_modules", called="LoRA"),
    ],
    "FSDP does not combine with {}. Drop that, or shard with --use-distributed-optimizer in the "
    "place of FSDP.",
    separator=" or ",
)

_UNEVEN_STAGES = Exclusion(
    _flags("num_layer_list"),
    _fields(
        "account_for_embedding_in_pipeline_split",
        "account_for_loss_in_pipeline_split",
        "decoder_first_pipeline_num_layers",
        "decoder_last_pipeline_num_layers",
        "num_layers_in_first_pipeline_stage",
        "num_layers_in_last_pipeline_stage",
        "num_layers_per_virtual_pipeline_stage",
        "num_virtual_stages_per_pipeline_rank",
        "pipeline_model_parallel_layout",
        "virtual_pipeline_model_parallel_size",
    ),
    "num_layer_list and {} both place the layers. Use one of them.",
    error=OptionError,
)

# These hold for a TransformerConfig, and for the command line that will make one.
FOR_MODELS = (
    _UNEVEN_STAGES,
    Exclusion(
        _flags("embed_layernorm"),
        [Setting("mtp_num_layers", called="multi-token prediction")],
        "embed_layernorm is not supported with {}.",
    ),
    Exclusion(
        _flags("lora_target_modules"),
        [
            *_fields(
                "moe_shared_expert_overlap",
                "moe_mlp_glu_interleave_size",
                "moe_shared_expert_glu_interleave_size",
            ),
            Setting(
                "moe_router_load_balancing_type",
                when=lambda kinds: "quantile_balancing" in kinds,
                called="quantile_balancing",
            ),
        ],
        "LoRA is not supported with {}. Turn it off.",
    ),
    Exclusion(
        _flags("overlap_moe_expert_parallel_comm"),
        _fields("recompute_mlp_num_layers"),
        "overlap_moe_expert_parallel_comm runs an MoE layer in parts, which {} cannot recompute. "
        "Turn one of them off.",
    ),
    Exclusion(
        _flags("fix_router"),
        _flags("moe_expert_capacity_factor", "use_legacy_models"),
        "--fix-router does not combine with {}. Leave one of them out.",
    ),
    Exclusion(
        _flags("init_norm_weight_in_fp32"),
        [*_FSDP, *_flags("fp32_residual_connection", "use_legacy_models", "use_megatron_fsdp")],
        "--init-norm-weight-in-fp32 does not combine with {}. Leave one of them out.",
    ),
    Exclusion(
        _flags("qk_clip"),
        [
            *_FSDP,
            *_flags(
                "lora_target_modules",
                "optimizer_cpu_offload",
                "overlap_param_gather_with_optimizer_step",
                "reuse_fp32_param",
                "swap_optimizer",
                "use_legacy_models",
                "use_megatron_fsdp",
                "use_precision_aware_optimizer",
            ),
        ],
        "--qk-clip rescales whole fp32 weights after each step, so it does not combine with {}.",
    ),
    Exclusion(
        _flags("qk_clip", "log_max_attention_logit"),
        [_other_than("softmax_type", "vanilla", called="--softmax-type {}")],
        "The largest attention logit is not known beside the sinks of {}.",
    ),
    Exclusion(
        _flags("mla_down_proj_fusion"),
        [_above("tensor_model_parallel_size", 1, "tensor parallelism", compat.FUSED_MLA_HAS_TP)],
        "mla_down_proj_fusion works under {} from Megatron 0.19. Turn it off.",
    ),
    Exclusion(
        _flags("mtp_num_layers"),
        [_above("context_parallel_size", 1, "context parallelism", compat.MTP_HAS_CP)],
        "Multi-token prediction works under {} from Megatron 0.14. Upgrade it, or set "
        "context_parallel_size to 1.",
    ),
)

# Of the options that define a model, those that legacy layers implement. The others are refused.
_LEGACY_HAS = {
    "add_dense_bias",
    "add_rmsnorm_offset",
    "embed_layernorm",
    "embedding_multiplier_scale",
    "geglu",
    "gelu_tanh",
    "input_embeds_norm",
    "skip_bias_add",
    "sliding_window",
}
_VIRTUAL_STAGES = ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")

REDUCING_TIED_WEIGHTS = Setting(
    "overlap_grad_reduce",
    "untie_embeddings_and_output_weights",
    when=lambda overlaps, is_untied: overlaps and not is_untied,
    called="tied embeddings",
    unless=compat.COMBINED_1F1B_REUSES_WEIGHTS,
)
REDUCING_UNDER_MTP = Setting(
    "overlap_grad_reduce",
    "mtp_num_layers",
    when=lambda overlaps, layers: overlaps and layers,
    called="multi-token prediction",
    unless=compat.COMBINED_1F1B_REUSES_WEIGHTS,
)

# These hold for a command line only.
FOR_RUNS = (
    Exclusion(
        _flags("overlap_moe_expert_parallel_comm"),
        [REDUCING_TIED_WEIGHTS, REDUCING_UNDER_MTP],
        "--overlap-moe-expert-parallel-comm and --overlap-grad-reduce combine with {} from "
        "Megatron 0.16. Upgrade it, or leave one of them out.",
    ),
    Exclusion(
        _flags("use_legacy_models"),
        [
            *(
                _other_than(name, option.default)
                for name, option in options.MODEL_OPTIONS.items()
                if name not in _LEGACY_HAS
            ),
            *_FSDP,
            *_flags(
                "activation_func_clamp_value",
                "attention_output_gate",
                "experimental_attention_variant",
                "fine_grained_activation_offloading",
                "glu_linear_offset",
                "multi_latent_attention",
                "no_rope_freq",
                "qk_l2_norm",
                "qk_layernorm",
                "quick_geglu",
                "recompute_mlp_num_layers",
                "spec",
                "use_mup",
                "moe_expert_capacity_factor",
                "moe_router_enable_expert_bias",
                "moe_router_group_topk",
                "moe_router_topk_scaling_factor",
                "moe_shared_expert_intermediate_size",
            ),
            _other_than("moe_layer_freq", 1),
            _other_than("moe_router_score_function", "softmax"),
            Setting(
                "moe_router_topk",
                "num_experts",
                when=lambda topk, experts: experts and topk > 2,
                called="--moe-router-topk above 2",
            ),
            Setting(
                "moe_router_pre_softmax",
                "moe_router_topk",
                when=lambda is_first, topk: is_first and topk > 1,
            ),
            *(
                Setting(
                    name,
                    called="virtual stages, from Megatron 0.13",
                    unless=compat.LEGACY_HAS_VIRTUAL_STAGES,
                )
                for name in _VIRTUAL_STAGES
            ),
        ],
        "Legacy models lack {}. Drop --use-legacy-models.",
    ),
    Exclusion(
        _flags("enable_high_availability"),
        [
            *_FSDP,
            *_flags(
                "use_custom_fsdp",
                "use_megatron_fsdp",
                "data_parallel_random_init",
                "exit_signal_handler",
                "inprocess_restart",
                "optimizer_cpu_offload",
                "use_precision_aware_optimizer",
                "overlap_param_gather_with_optimizer_step",
                "sequence_packing_scheduler",
                # A restart must resume all of the newest state.
                "ckpt_step",
                "lora_load",
                "no_load_optim",
                "no_load_rng",
                "no_save_optim",
                "no_save_rng",
            ),
            _other_than("optimizer", "adam", called="--optimizer {}"),
            _above("num_distributed_optimizer_instances", 2, "more than two optimizer instances"),
        ],
        "High availability does not combine with {}.",
    ),
    Exclusion(
        _flags("use_fsdp1"),
        _flags("use_torch_fsdp2"),
        "use_fsdp1 and {} exclude each other. Drop one.",
        error=OptionError,
    ),
    Exclusion(
        (),
        [Setting("optimizer_cpu_offload", unless=compat.HOST_OPTIMIZER_LOADS_EXACTLY)],
        "{} needs Megatron 0.21: before that, it can load checkpoints wrongly. --swap-optimizer "
        "saves as much.",
    ),
    _BESIDE_FSDP,
    Exclusion(_FSDP, _flags("async_save"), "FSDP saves only synchronously. Drop {}."),
    Exclusion(
        _flags("is_instruction_dataset"),
        [
            *_flags("mock_data", "eod_mask_loss", "sft"),
            *(  # --pack does what these ask for
                Setting(name, "pack", when=lambda is_on, is_packed: is_on and not is_packed)
                for name in ("reset_attention_mask", "reset_position_ids")
            ),
        ],
        "{} does not apply to --is-instruction-dataset, whose samples are single conversations. "
        "Leave it out.",
        separator=" or ",
        error=OptionError,
    ),
    Exclusion(
        _flags("pack"),
        [
            *_flags("use_legacy_models", "dataloader_inter_document_masking"),
            _other_than("tokenizer_padding_side", "right", called="padding on the left"),
        ],
        "--pack does not combine with {}. Leave one of them out.",
        error=OptionError,
    ),
)

# The remaining rows have no flag of their own. Whoever runs the feature enforces its row.
FSDP_WRAPPER = Exclusion((), _BESIDE_FSDP.excluded, _BESIDE_FSDP.message, _BESIDE_FSDP.separator)
OUR_CLIPPING = Exclusion(
    (),
    [
        _other_than("optimizer", "adam", "sgd", called="the optimizer {}"),
        _other_than("grad_norm_skip_threshold", math.inf, called="grad_norm_skip_threshold"),
        _other_than("dsa_indexer_clip_grad", called="dsa_indexer_clip_grad"),
    ],
    "adaptive_clip_grad_norm and clip_grad_async do not combine with {}. Drop one.",
)
OUR_SCRIPT = Exclusion(
    (),
    _flags(
        "check_for_spiky_loss",
        "dataloader_inter_document_masking",
        "fim_data",
        "heterogeneous_layers_config_path",
        "logits_load_dir",
        "logits_load_directory",
        "per_dataset_sequences_path",
        "sft",
        "use_varlen_dataset",
        "yaml_cfg",
    ),
    "megatron_npu.pretrain_gpt lacks {}. Run NVIDIA's pretrain_gpt.py under megatron_npu.run "
    "instead.",
)
PLANNER = Exclusion(
    (),
    [
        *_fields(
            "experimental_attention_variant",
            "mtp_num_layers",
            "lora_target_modules",
            "use_legacy_models",
            "use_torch_fsdp2",
            "use_fsdp1",
            "spec",
        ),
        _above("context_parallel_size", 1, "context_parallel_size"),
        _other_than("optimizer", "adam", called="the optimizer {}"),
    ],
    "The planner does not model {}. Leave that out.",
)

TABLE = (*FOR_MODELS, *FOR_RUNS, FSDP_WRAPPER, OUR_CLIPPING, OUR_SCRIPT, PLANNER)
