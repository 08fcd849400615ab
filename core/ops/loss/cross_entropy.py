"""Vocab-parallel cross entropy's steps, without the indexing that makes an NPU wait or crawl."""

from torch import Tensor

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def gather_predicted_logits(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    logits_max: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Which targets other ranks hold, our targets' columns, and their logits less the maximum."""
    here = (target >= vocab_start_index) & (target < vocab_end_index)
    columns = (target - vocab_start_index) * here
    logits = vocab_parallel_logits.gather(-1, columns.unsqueeze(-1)).squeeze(-1)
    # Not a product: another rank's target reads column 0 here, which may be -inf.
    elsewhere = ~here
    return elsewhere, columns.reshape(-1), (logits - logits_max).masked_fill(elsewhere, 0)


def calculate_predicted_logits(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    logits_max: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
) -> tuple[Tensor, ...]:
    gathered = gather_predicted_logits(
        vocab_parallel_logits, target, logits_max, vocab_start_index, vocab_end_index
    )
    exponentials = vocab_parallel_logits.sub_(logits_max.unsqueeze(-1)).exp_()
    return *gathered, exponentials.sum(-1), exponentials


def calculate_gradients(
    grad_2d: Tensor,
    arange_1d: Tensor,
    masked_target_1d: Tensor,
    softmax_update: Tensor,
    grad_input: Tensor,
    grad_output: Tensor,
) -> Tensor:
    """softmax - one_hot(target), scaled. `grad_2d` is a view of `grad_input`."""
    grad_2d.scatter_add_(1, masked_target_1d.unsqueeze(1), -softmax_update.unsqueeze(1))
    return grad_input.mul_(grad_output.unsqueeze(-1))


def patch_cross_entropy(patcher: Patcher) -> None:
    moved = Releases(since="0.21")
    package = "ops.loss" if patcher.release in moved else "tensor_parallel"
    steps = f"megatron.core.{package}.cross_entropy.VocabParallelCrossEntropy"
    patcher.replace(
        f"{steps}.calculate_predicted_logits",
        calculate_predicted_logits,
        why="Assigning through a boolean mask makes the host wait",
    )
    patcher.replace(
        f"{steps}.calculate_gradients",
        calculate_gradients,
        why="index_put can fall to the NPU's slow AI CPU",
    )
    patcher.replace(
        "megatron.core.ops.loss.fused_cross_entropy._gather_predicted_logits",
        gather_predicted_logits,
        why="The same for --cross-entropy-loss-fusion, which has its own copy",
        releases=moved,
    )
