"""The fused operators by name, and the forms in which this process has run them."""

import collections

from megatron_npu.log import notice

# What each runs on an NPU.
KERNELS = {
    "attention": ("npu_fusion_attention",),
    "decoding": ("npu_fused_infer_attention_score",),
    "rms_norm": ("npu_rms_norm",),
    "layer_norm": ("native_layer_norm",),
    "swiglu": ("npu_swiglu",),
    "gelu": ("npu_gelu",),
    "rotary": ("npu_rotary_mul",),
    "softmax": ("npu_scaled_masked_softmax",),
    "grouped_matmul": ("npu_grouped_matmul",),
    "permutation": ("npu_moe_token_permute",),
    "adamw": ("_fused_adamw_",),
    "mc2": ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base"),
}
OPERATOR_OF = {kernel: name for name, kernels in KERNELS.items() for kernel in kernels}
PYTORCH_FORM = "PyTorch form"

forms: dict[str, set[str]] = collections.defaultdict(set)
fallbacks: dict[str, set[str]] = collections.defaultdict(set)


def ran(operator: str, form: str) -> None:
    forms[operator].add(form)


def fell_back(operator: str, why: str, instead: str) -> None:
    fallbacks[operator].add(why)
    notice(f"{why}; using {instead}.")
