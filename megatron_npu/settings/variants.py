"""What sparse attention (DSA) and the gated delta net need of the other settings."""

from collections.abc import Iterator

from megatron_npu import compat
from megatron_npu.errors import Problems, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.settings.options import get

FIELD = "experimental_attention_variant"
SPARSE, LINEAR = "dsa", "gated_delta_net"
_NAMES = {SPARSE: "Sparse attention", LINEAR: "The gated delta net"}
_WITHOUT_LORA = {
    SPARSE: ("linear_kv_up_proj", "whose weight it absorbs into the queries"),
    LINEAR: ("in_proj", "which is saved as six tensors"),
}
# The settings that only Megatron's Triton kernels, or its own attention, would honour.
_OFF_IN_SPARSE = (
    "add_bias_linear",
    "attention_output_gate",
    "attn_logit_softcapping",
    "log_max_attention_logit",
    "qk_clip",
    "qk_l2_norm",
    "sliding_window",
    "window_size",
)
_FIXED_IN_SPARSE = {
    "dsa_indexer_kpool": 1,
    "dsa_indexer_mode": "standard",
    "softmax_type": "vanilla",
}


def of(settings: object) -> str | None:
    """Return the variant in the spelling that every release takes."""
    variant = get(settings, FIELD)
    return LINEAR if variant == "gdn" else variant


def check(settings: object) -> Problems:
    if (variant := of(settings)) is None:
        return
    if variant not in _NAMES:
        yield UnsupportedError(
            f"{FIELD}={variant} exists only as CUDA kernels. We have {SPARSE} and {LINEAR}."
        )
    elif not compat.HAS_ATTENTION_VARIANTS:
        yield UnsupportedError(
            f"{_NAMES[variant]} needs Megatron 0.19. Upgrade from {compat.release()}."
        )
    elif needs := list(_unmet_needs(settings, variant)):
        yield UnsupportedError(f"{_NAMES[variant]} needs {', and '.join(needs)}.")


def _unmet_needs(settings: object, variant: str) -> Iterator[str]:
    if get(settings, "transformer_impl") == "local":
        yield "transformer_impl=transformer_engine"
    is_split = (get(settings, "tensor_model_parallel_size") or 1) > 1
    is_needed = variant == SPARSE or not compat.DELTA_NET_SUMS_ITS_NORM
    if is_split and is_needed and not get(settings, "sequence_parallel"):
        yield "sequence_parallel beside tensor parallelism"
    if get(settings, "tokenizer_padding_side") == "left":
        yield "padding on the right"
    layer, why = _WITHOUT_LORA[variant]
    if any(name.endswith(layer) for name in get(settings, "lora_target_modules") or ()):
        yield f"no LoRA on {layer}, {why}"
    if variant == SPARSE:
        yield from _needs_of_sparse_attention(settings)
    elif get(settings, "swiglu") is False:
        yield "swiglu, since its convolution takes the MLP's activation"


def _needs_of_sparse_attention(settings: object) -> Iterator[str]:
    if not get(settings, "multi_latent_attention"):
        yield "multi_latent_attention"
    for name in ("dsa_indexer_n_heads", "dsa_indexer_head_dim", "dsa_indexer_topk"):
        if not get(settings, name):
            yield name
    width = get(settings, "dsa_indexer_head_dim") or 1
    if get(settings, "dsa_indexer_rotate_activation") and width.bit_count() > 1:
        yield "a dsa_indexer_head_dim that is a power of two, for the Hadamard rotation"
    if get(settings, "qk_layernorm") and not get(settings, "q_lora_rank"):
        yield "a q_lora_rank beside qk_layernorm"
    for name, usual in _FIXED_IN_SPARSE.items():
        if get(settings, name) not in (None, usual):
            yield f"{name}={usual}"
    for name in _OFF_IN_SPARSE:
        if get(settings, name):
            yield f"{name} off"


def resolve(config: object) -> None:
    """Our operators take the place of the kernels and collectives that a config may name."""
    if of(config) == LINEAR and get(config, "gdn_kernel_backend"):
        vars(config)["gdn_kernel_backend"] = "torch"  # which Megatron accepts under any settings
    if of(config) != SPARSE:
        return
    if get(config, "dsa_kernel_backend") not in (None, "none"):
        notice("dsa_kernel_backend has no effect: sparse attention runs on our own operator.")
    vars(config)["dsa_kernel_backend"] = "none"
    if (get(config, "context_parallel_size") or 1) > 1:
        if get(config, "context_parallel_algo") or get(config, "cp_comm_type") == "a2a":
            notice("Under context parallelism sparse attention always gathers its small keys.")
        vars(config).update(cp_comm_type="allgather", context_parallel_algo=None)
    if get(config, "attention_dropout"):
        notice("Sparse attention has no dropout, as in Megatron. attention_dropout is unused.")
