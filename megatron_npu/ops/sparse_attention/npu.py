"""Sparse attention on Ascend's lightning indexer, sparse FlashAttention and fused indexer loss."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_npu.ops.cache import constant
from megatron_npu.ops.dispatch import takes_npu_kernel
from megatron_npu.ops.sparse_attention import blockwise
from megatron_npu.ops.sparse_attention.spec import Indexer, Spec
from megatron_npu.ops.trial import Draw, Trial

# The loss kernel's limits, within which a caller keeps each call.
MOST_QUERIES, MOST_SEQUENCES = 8192, 256
_HALVES = (torch.float16, torch.bfloat16)
_IN_THOUSANDS = range(1024, 8193, 1024)
_ABSORBED = 2


class Attended(NamedTuple):
    """The output, and what the loss kernel takes of this call."""

    output: Tensor
    operands: tuple[Tensor, ...]  # query and key, and their rotary channels
    statistics: tuple[Tensor, ...]


def _indexer_limits(indexer: Indexer, spec: Spec) -> dict[str, bool]:
    return {
        "fp16 or bf16": indexer.query.dtype in _HALVES,
        "an indexer with heads of size 128": indexer.query.shape[2] == 128,
        "an indexer with 8, 16, 32 or 64 heads": indexer.query.shape[1] in (8, 16, 32, 64),
        "scores with a ReLU": spec.relu,
    }


def can_select(indexer: Indexer, spec: Spec) -> bool:
    def limits() -> dict[str, bool]:
        is_allowed = spec.topk <= 2048 or spec.topk in _IN_THOUSANDS
        topk = {"a top-k up to 2048, or a multiple of 1024 up to 8192": is_allowed}
        return _indexer_limits(indexer, spec) | topk

    return _takes(_SELECTING, indexer.query, spec, limits)


def can_attend(query: Tensor, spec: Spec) -> bool:
    def limits() -> dict[str, bool]:
        return {
            "fp16 or bf16": query.dtype in _HALVES,
            "a key rank of 512 and 64 rotary channels": (spec.value_width, query.shape[2])
            == (512, 576),
            "1, 2, 4 and so on up to 128 heads": query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128),
        }

    return _takes(_ATTENDING, query, spec, limits)


def can_compute_loss(query: Tensor, indexer: Indexer, spec: Spec) -> bool:
    def limits() -> dict[str, bool]:
        return _indexer_limits(indexer, spec) | {
            "--dsa-indexer-use-sparse-loss": spec.sparse_loss,
            "32, 64 or 128 heads": query.shape[1] in (32, 64, 128),
            "a top-k that is a multiple of 1024 up to 8192": spec.topk in _IN_THOUSANDS,
            "at most 131072 positions": max(spec.key_lengths) <= 2**17,
        }

    return _takes(_LEARNING, query, spec, limits)


def _takes(trial: Trial, x: Tensor, spec: Spec, limits: Any) -> bool:
    return spec.fused and takes_npu_kernel(trial.kernel, x, limits) and trial.passes(x.device)


def _ends(spec: Spec) -> list[tuple[int, ...]]:
    return [tuple(itertools.accumulate(x)) for x in (spec.query_lengths, spec.key_lengths)]


def _ends_on(device: torch.device, spec: Spec) -> list[Tensor]:
    return [constant(ends, torch.int32, device) for ends in _ends(spec)]


def _as_the_kernels_take_it(indexer: Indexer) -> list[Tensor]:
    """The weights are in 16 bits too, since the Ascend 950 takes no others."""
    query, key, weights = indexer
    return [x.detach().contiguous() for x in (query, key.unsqueeze(1), weights.to(query.dtype))]


def select(indexer: Indexer, spec: Spec) -> Tensor:
    query_ends, key_ends = _ends_on(indexer.query.device, spec)
    indices, _ = torch.ops.npu.npu_lightning_indexer(
        *_as_the_kernels_take_it(indexer),
        actual_seq_lengths_query=query_ends,
        actual_seq_lengths_key=key_ends,
        layout_query="TND",
        layout_key="TND",
        sparse_count=spec.topk,
    )
    return indices.squeeze(1)


def attention(query: Tensor, key: Tensor, indices: Tensor, spec: Spec) -> Attended:
    """Run the kernel, which torch_npu's own derivative makes differentiable."""
    parts = (x.split(spec.value_width, -1) for x in (query, key.unsqueeze(1)))
    q, q_rope, k, k_rope = (x.contiguous() for x in itertools.chain(*parts))
    query_ends, key_ends = _ends_on(query.device, spec)
    output, *statistics = torch.ops.npu.npu_sparse_flash_attention(
        q,
        k,
        k,
        indices.unsqueeze(1),
        spec.scale,
        actual_seq_lengths_query=query_ends,
        actual_seq_lengths_kv=key_ends,
        query_rope=q_rope,
        key_rope=k_rope,
        layout_query="TND",
        layout_kv="TND",
        attention_mode=_ABSORBED,
        return_softmax_lse=True,
    )
    if output.requires_grad:  # the derivative passes the gradient on as it comes
        output.register_hook(Tensor.contiguous)
    operands = tuple(x.detach() for x in (q, k, q_rope, k_rope))
    return Attended(output, operands, tuple(x.detach() for x in statistics))


def indexer_loss(
    attended: Attended, indexer: Indexer, indices: Tensor, spec: Spec
) -> tuple[Tensor, Indexer]:
    q, k, q_rope, k_rope = attended.operands
    query_ends, key_ends = _ends(spec)
    d_query, d_key, d_weights, loss = torch.ops.npu.npu_sparse_lightning_indexer_grad_kl_loss(
        q,
        k,
        *_as_the_kernels_take_it(indexer),
        indices.unsqueeze(1),
        *attended.statistics,
        spec.scale,
        query_rope=q_rope,
        key_rope=k_rope,
        actual_seq_qlen=query_ends,
        actual_seq_klen=key_ends,
        layout="TND",
    )
    return loss.squeeze(0), Indexer(d_query, d_key.squeeze(1), d_weights.to(indexer.weights.dtype))


def _trial_inputs(draw: Draw, topk: int) -> tuple[Tensor, Tensor, Indexer, Spec]:
    indexer = Indexer(draw(24, 8, 128), draw(40, 128), draw(24, 8) / 32)
    return draw(24, 32, 576), draw(40, 576), indexer, Spec((8, 16), (24, 16), topk, 0.04, 512)


def _check_selecting(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    """Rounding may swap two keys of nearly one score, so this compares the chosen keys' scores."""
    _, _, indexer, spec = _trial_inputs(draw, topk=8)
    query, key, weights = (x.cpu().float() for x in indexer)
    scores = (weights[:, None] @ (query @ key.t()).relu()).squeeze(1)
    first_keys = torch.tensor([0] * 8 + [24] * 16, device="cpu")[:, None]
    ours, plain = (form(indexer, spec).cpu().long() for form in (select, blockwise.select))
    yield (ours < 0).float() + 1, (plain < 0).float() + 1
    last = len(key) - 1  # a faulty kernel may return any index
    chosen = [scores.gather(1, (x + first_keys).clamp(0, last)) * (x >= 0) for x in (ours, plain)]
    yield chosen[0].sum(1), chosen[1].sum(1)


def _check_attending(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    query, key, indexer, spec = _trial_inputs(draw, topk=1024)
    indices, grad = blockwise.select(indexer, spec), draw(24, 32, 512)
    operands = query.requires_grad_(), key.requires_grad_()
    with torch.inference_mode(False), torch.enable_grad():
        ours = attention(query, key, indices, spec).output
        plain = blockwise.attention(query, key, indices, spec)
    yield ours, plain
    if ours.requires_grad:
        grads = (torch.autograd.grad(output, operands, grad) for output in (ours, plain))
        yield from zip(*grads, strict=True)


def _check_learning(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    query, key, indexer, spec = _trial_inputs(draw, topk=1024)
    indices = blockwise.select(indexer, spec)
    ours = indexer_loss(attention(query, key, indices, spec), indexer, indices, spec)
    plain = blockwise.indexer_loss(query, key, indexer, indices, spec)
    yield ours[0], plain[0]
    yield from zip(ours[1], plain[1], strict=True)


_INSTEAD = "the PyTorch form"
_SELECTING = Trial("npu_lightning_indexer", "choosing the keys", _INSTEAD, _check_selecting)
_ATTENDING = Trial("npu_sparse_flash_attention", "sparse attention", _INSTEAD, _check_attending)
_LEARNING = Trial(
    "npu_sparse_lightning_indexer_grad_kl_loss", "the indexer's loss", _INSTEAD, _check_learning
)
