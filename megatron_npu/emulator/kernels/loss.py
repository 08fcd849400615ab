"""The output layer fused with the cross entropy, over a share of the vocabulary."""

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require, require_like


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    """The GEMM's result passes through 16 bits before the vector cores read it."""
    require(x.dtype in (torch.float16, torch.bfloat16), "input", "be fp16 or bf16")
    require(x.dim() == 2 and 0 < x.shape[1] <= 65534, "input", "be a matrix up to 65534 wide")
    fits = weight.dtype == x.dtype and weight.dim() == 2 and weight.shape[1] == x.shape[1]
    require(fits, "weight", "be a matrix with the input's dtype and width")
    return (x.float() @ weight.float().t()).to(x.dtype)


def _require_statistic(name: str, statistic: Tensor | None, tokens: int) -> Tensor:
    require(statistic is not None, name, "be given")
    assert statistic is not None
    require_like(name, statistic, torch.empty(tokens, device="meta"))
    return statistic[:, None]


def _as_bits(flags: Tensor) -> Tensor:
    padded = torch.cat([flags, flags.new_ones(-len(flags) % 8)]).view(-1, 8)
    return (padded * 2 ** torch.arange(8)).sum(1).to(torch.uint8)


def _as_flags(bits: Tensor, count: int) -> Tensor:
    return (bits[:, None] // 2 ** torch.arange(8) % 2).flatten()[:count].bool()


@kernel
def npu_fused_linear_online_max_sum(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    return_logits: bool = False,
) -> tuple[Tensor | None, ...]:
    """Return the softmax statistics, and where the targets are. The range's end is exclusive."""
    logits = _logits(input, weight)
    is_index = target.dtype in (torch.int32, torch.int64) and target.shape == input.shape[:1]
    require(is_index, "target", "be int32 or int64, with an entry for each row of the input")
    require(vocab_start_index >= 0, "vocab_start_index", "not be negative")
    count = vocab_end_index - vocab_start_index
    require(0 <= count <= len(weight), "vocab_end_index", "leave at most the weight's rows")
    is_elsewhere = (target < vocab_start_index) | (target >= vocab_end_index)
    columns = (target - vocab_start_index).masked_fill(is_elsewhere, 0)
    maximum = logits.float().amax(1)
    below = logits.float() - maximum[:, None]
    predicted = below.gather(1, columns.long()[:, None])[:, 0].masked_fill(is_elsewhere, 0)
    statistics = maximum, below.exp().sum(1), predicted
    return *statistics, _as_bits(is_elsewhere), columns, logits if return_logits else None


@kernel
def npu_fused_cross_entropy_loss_with_max_sum(
    logits_max: Tensor,
    sum_exp_logits: Tensor,
    predicted_logits: Tensor,
    vocab_parallel_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the loss and, if the logits are given, their softmax in fp32."""
    maximum = _require_statistic("logits_max", logits_max, len(logits_max))
    total = _require_statistic("sum_exp_logits", sum_exp_logits, len(logits_max))
    _require_statistic("predicted_logits", predicted_logits, len(logits_max))
    loss = sum_exp_logits.log() - predicted_logits
    if vocab_parallel_logits is None:
        return loss, None
    return loss, (vocab_parallel_logits.float() - maximum).exp() / total


@kernel
def npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    target_mask: Tensor,
    masked_target: Tensor,
    logits_max: Tensor | None = None,
    sum_exp_logits: Tensor | None = None,
    softmax: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the input and of the weight, both in 16 bits."""
    logits, tokens = _logits(input, weight), len(input)
    require(len(weight) >= 128, "weight", "have at least 128 rows")
    is_packed = target_mask.dtype == torch.uint8 and 8 * len(target_mask) >= tokens
    require(is_packed, "target_mask", "be uint8, with a bit for each row of the input")
    if softmax is None:
        maximum = _require_statistic("logits_max", logits_max, tokens)
        total = _require_statistic("sum_exp_logits", sum_exp_logits, tokens)
        softmax = (logits.float() - maximum).exp() / total
    else:  # two rows must fit in the unified buffer
        require(len(weight) <= 24_528 and tokens <= 65_536, "softmax", "be 65536 by 24528 at most")
    require_like("softmax", softmax, logits.float())
    is_target = torch.arange(len(weight)) == masked_target[:, None]
    is_target = is_target & ~_as_flags(target_mask, tokens)[:, None]
    d_logits = (softmax - is_target.float()) * _require_statistic("grad", grad, tokens)
    d_logits = d_logits.to(input.dtype).float()
    grads = d_logits @ weight.float(), d_logits.t() @ input.float()
    return grads[0].to(input.dtype), grads[1].to(input.dtype)
