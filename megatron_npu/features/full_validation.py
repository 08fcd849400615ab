"""Make `--full-validation` work with one validation set, and beside a test set.

Megatron replaces `eval_iters` by the length of the validation set. It then expects a list of such
lengths, and takes the same number of steps through the test set, which has too few samples.
"""

from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext

from megatron_npu import compat
from megatron_npu.patching import shadowing
from megatron_npu.settings.options import get

_test_iterations = 0


def remember_the_test_length(args: Namespace) -> None:
    """Call this before Megatron builds its data iterators."""
    global _test_iterations
    if get(args, "full_validation"):
        _test_iterations = compat.validation_settings(args).eval_iters


def evaluating(args: Namespace, is_test: bool) -> AbstractContextManager[None]:
    """Go around one evaluation."""
    if not get(args, "full_validation"):
        return nullcontext()
    settings = compat.validation_settings(args)
    if is_test:
        plain = {"full_validation": False, "multiple_validation_sets": False}
        return shadowing(settings, eval_iters=_test_iterations, **plain)
    if settings.multiple_validation_sets:
        return nullcontext()
    return shadowing(settings, eval_iters=[settings.eval_iters])
