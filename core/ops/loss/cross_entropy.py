"""The steps of the vocab-parallel cross entropy, without advanced indexing.

On an NPU, indexing by a boolean mask is a host sync, and `index_put` may run on its slow AI CPU.
"""

from torch import Tensor

from megatron_npu import compat
from megatron_npu.patching import Patcher


def gather_predicted_logits(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    logits_max: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the targets' logits in this rank's part of the vocabulary.

    Return which targets other ranks hold, each target's column here, and its logit less the
    maximum, which is 0 for another rank's target.
    """
    here = (target >= vocab_start_index) & (target < vocab_end_index)
    columns = (target - vocab_start_index) * here
    logits = vocab_parallel_logits.gather(-1, columns.unsqueeze(-1)).squeeze(-1)
    # Fill, and do not multiply by zero: another rank's target reads column 0, which may be -inf.
    elsewhere = ~here
    return elsewhere, columns.reshape(-1), (logits - logits_max).masked_fill(elsewhere, 0)


def calculate_predicted_logits(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    logits_max: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
) -> tuple[Tensor, ...]:
    """Return the same, and then the sums of the exponentials and the exponentials themselves.

    The exponentials overwrite the logits.
    """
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
    """Return softmax - one_hot(target), times `grad_output`. `grad_2d` views `grad_input`."""
    grad_2d.scatter_add_(1, masked_target_1d.unsqueeze(1), -softmax_update.unsqueeze(1))
    return grad_input.mul_(grad_output.unsqueeze(-1))


def patch(patcher: Patcher) -> None:
    module = compat.installed_path("megatron.core.ops.loss.cross_entropy")
    steps = f"{module}.VocabParallelCrossEntropy"
    patcher.replace(
        f"{steps}.calculate_predicted_logits",
        calculate_predicted_logits,
        why="Assigning through a boolean mask is a host sync",
    )
    patcher.replace(
        f"{steps}.calculate_gradients",
        calculate_gradients,
        why="index_put can fall to the NPU's slow AI CPU",
    )
