"""Every fused operator, declared once.

`--disable-ops`, the switches of a config, the start-up summary and the doctor all derive from this
table. It imports no torch, because the command line's help reads it too.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Operator:
    """A fused operator, and the settings that turn it off.

    Attributes:
        name: what `--disable-ops`, the start-up summary and the doctor call it.
        kernels: the kernels that it chooses among on an NPU, as torch_npu's errors name them.
        option: our boolean option that turns it off, if it has one of its own.
        config_switch: the field of Megatron's TransformerConfig that selects it, if there is one.
            `settings/fusions.py` gives that field its value.
    """

    name: str
    kernels: tuple[str, ...] = ()
    option: str | None = None
    config_switch: str | None = None


OPERATORS = {
    operator.name: operator
    for operator in (
        Operator(
            "attention",
            kernels=(
                "npu_fusion_attention",
                "npu_fusion_attention_v2",
                "npu_ring_attention_update",
            ),
        ),
        Operator(
            "sparse_attention",
            kernels=(
                "npu_lightning_indexer",
                "npu_sparse_flash_attention",
                "npu_sparse_lightning_indexer_grad_kl_loss",
            ),
        ),
        Operator("decoding", kernels=("npu_fused_infer_attention_score",), option="infer_fa"),
        Operator("rms_norm", kernels=("npu_rms_norm",), option="use_fused_rmsnorm"),
        Operator("layer_norm", kernels=("native_layer_norm",)),
        Operator(
            "swiglu",
            kernels=("npu_swiglu",),
            option="use_fused_swiglu",
            config_switch="bias_activation_fusion",
        ),
        Operator("gelu", kernels=("npu_gelu", "npu_geglu")),
        Operator(
            "rotary",
            kernels=("npu_rotary_mul",),
            option="use_fused_rotary_pos_emb",
            config_switch="apply_rope_fusion",
        ),
        Operator(
            "softmax", kernels=("npu_scaled_masked_softmax",), config_switch="masked_softmax_fusion"
        ),
        Operator("grouped_matmul", kernels=("npu_grouped_matmul",)),
        Operator("permutation", kernels=("npu_moe_token_permute",)),
        Operator(
            "cross_entropy",
            kernels=(
                "npu_fused_linear_online_max_sum",
                "npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
            ),
            option="use_fused_cross_entropy",
        ),
        Operator("weight_gradient", kernels=("addmm_", "npu_grouped_matmul_add_")),
        Operator("adamw", kernels=("_fused_adamw_",)),
        # `use_mc2` is not its `option`: that one is off by default, and turns a feature on.
        Operator("mc2", kernels=("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base")),
    )
}

OPERATOR_OF_KERNEL = {
    kernel: operator.name for operator in OPERATORS.values() for kernel in operator.kernels
}
