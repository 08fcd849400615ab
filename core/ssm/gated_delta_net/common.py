"""Our operators under the signatures of flash-linear-attention, which Megatron calls."""

import functools
from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import Tensor

from megatron_npu import compat
from megatron_npu.errors import UnsupportedError
from megatron_npu.layers.packed_seq_params import read_packing
from megatron_npu.ops.causal_conv import causal_conv_silu
from megatron_npu.ops.delta_rule import gated_delta_rule
from megatron_npu.ops.rms_norm import rms_norm
from megatron_npu.ops.transfer import to_device
from megatron_npu.patching import Patcher, holding

_lengths: ContextVar[tuple[int, ...] | None] = ContextVar("lengths", default=None)


def in_documents(lengths: tuple[int, ...] | None) -> AbstractContextManager[None]:
    """Have the operators keep documents of these lengths apart, sample after sample."""
    return holding(_lengths, lengths)


def _documents(x: Tensor, cu_seqlens: Tensor | None) -> Tensor | None:
    lengths = _lengths.get()
    if cu_seqlens is not None:
        lengths = read_packing(cu_seqlens, None, x.shape[1], 1).lengths
    return _numbered(lengths, x.device).view(x.shape[:2]) if lengths else None


@functools.lru_cache(maxsize=32)
def _numbered(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        numbers = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int32, device="cpu"))
        return to_device(numbers, device)


def _refuse_a_state(initial_state: Tensor | None, output_final_state: bool) -> None:
    if initial_state is not None or output_final_state:
        raise UnsupportedError("Our gated delta net has no cache, so it runs whole sequences only.")


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """Scale the last dimension to length 1, which is an RMSNorm with a constant gain."""
    width = x.shape[-1]
    return rms_norm(x, x.new_full((width,), width**-0.5, dtype=torch.float32), eps / width)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, None]:
    _refuse_a_state(initial_state, output_final_state)
    if activation not in ("silu", "swish"):
        raise UnsupportedError(f"A gated delta net needs SiLU, not {activation}. Pass --swiglu.")
    return causal_conv_silu(x, weight, bias, _documents(x, cu_seqlens)), None


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, None]:
    _refuse_a_state(initial_state, output_final_state)
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    scale = k.shape[-1] ** -0.5 if scale is None else scale
    return gated_delta_rule(q, k, v, g, beta, scale, _documents(q, cu_seqlens)), None


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.core.ssm.gated_delta_net.common",
        {"HAVE_FLA": True, "l2norm": l2norm},
        why="The gated delta net without flash-linear-attention",
        releases=compat.HAS_ATTENTION_VARIANTS,
    )
