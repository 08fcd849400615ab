"""The gated delta rule in chunks, as batched GEMMs. torch_npu's kernel for it has no backward.

Each head has a state S [key width, value width]. A token decays it by exp(g), adds
beta * k (v - S'k)', and reads it with its query. Within a chunk these updates are one triangular
system, so the only loop is over the chunks, with one GEMM for each.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.recomputed import recomputed

CHUNK = 64
# Backward computes the chunks again, for this many positions at a time.
SPAN = 64 * CHUNK


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    documents: Tensor | None = None,
) -> Tensor:
    """Return the output for operands of [batch, positions, heads, width].

    `g` and `beta` have no width. `documents` has the number of each position's document, and the
    state starts from zero in each.
    """
    batch, length, heads, width = key.shape
    if documents is None:
        documents = torch.zeros(batch, length, dtype=torch.int32, device=key.device)
    before = torch.cat([documents[:, :1], documents[:, :-1]], 1)
    state = key.new_zeros(batch * heads, width, value.shape[3], dtype=accumulation_type(key))
    operands = query, key, value, g, beta, documents, before
    outputs = []
    for span in zip(*(x.split(SPAN, 1) for x in operands), strict=True):
        output, state = recomputed(functools.partial(_span, scale), state, *span)
        outputs.append(output)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _in_chunks(x: Tensor) -> Tensor:
    """Turn [batch, positions, heads, width] into [chunks, batch, heads, CHUNK, width]."""
    padded = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % CHUNK))
    return padded.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()


def _span(scale: float, state: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output of some chunks, and the state after them."""
    query, key, value, g, beta, documents, before = operands
    q, k, v = (_in_chunks(x).to(state.dtype) for x in (query, key, value))
    g, beta = (_in_chunks(x.unsqueeze(-1)).to(state.dtype) for x in (g, beta))
    documents, before = (_in_chunks(x[..., None, None]) for x in (documents, before))

    # The decay from position j to position i of a chunk, and from the state before the chunk.
    totals, levels = g.cumsum(-2), _levels(q.device)
    is_seen = (documents == documents.mT) & (levels >= 0)
    decay = (totals - totals.mT).masked_fill(~is_seen, -torch.inf).exp()
    from_state = totals.exp() * (documents == before[..., :1, :])

    # What each token writes is `written - reading @ state`.
    solution = _Inverse.apply(k @ k.mT * decay * beta) * beta.mT
    written, reading = solution @ v, solution @ (k * from_state)

    to_the_end = (k * decay[..., -1:, :].mT).mT
    kept = torch.eye(k.shape[-1], device=k.device) * from_state[..., -1:, :]
    steps = (x.flatten(1, 2) for x in (kept - to_the_end @ reading, to_the_end @ written))
    states = []
    for transition, addend in zip(*map(Tensor.unbind, steps), strict=True):
        states.append(state)
        state = torch.baddbmm(addend, transition, state)

    entering = torch.stack(states).unflatten(1, q.shape[1:3])
    output = (q * from_state) @ entering + (q @ k.mT * decay) @ (written - reading @ entering)
    output = (output * scale).to(query.dtype).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return output[:, : query.shape[1]], state


@functools.cache
def _levels(device: torch.device) -> Tensor:
    """For i >= j, the log2 of the smallest aligned block that has both. It is -1 for i < j."""
    with torch.inference_mode(False):
        rows = [
            [(i ^ j).bit_length() if i >= j else -1 for j in range(CHUNK)] for i in range(CHUNK)
        ]
        return torch.tensor(rows, dtype=torch.int32, device=device)


class _Inverse(torch.autograd.Function):
    """Inverts the identity plus the part of a matrix below its diagonal.

    It joins inverted diagonal blocks in pairs. A power series would lose all precision where a key
    repeats.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        levels = _levels(x.device)
        inverse = (levels == 0).to(x.dtype) - x * (levels == 1)
        for level in range(2, CHUNK.bit_length()):
            inverse = inverse - inverse @ (x * (levels == level)) @ inverse
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ grad @ inverse.mT) * (_levels(grad.device) > 0)
