"""Make `--full-validation` work with one validation set, and beside a test set.

Megatron replaces `eval_iters` by the length of the validation set. It then expects a list of such
lengths, and takes the same number of steps through the test set, which has too few samples. Before
0.18 a single validation set also runs out, since only several are read in a cycle.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from megatron_npu import compat
from megatron_npu.patching import shadowing
from megatron_npu.settings.options import get, parsed_arguments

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


class _InACycle:
    """A data loader that starts again at its end, and has the length of one pass."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        while len(self):
            yield from self._loader


def build_data_loaders(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the three data loaders, of which that for validation never runs out."""
    train, valid, test = original(*args, **kwargs)
    if valid and get(parsed_arguments(), "full_validation"):
        valid = [loader and _InACycle(loader) for loader in valid]
    return train, valid, test
