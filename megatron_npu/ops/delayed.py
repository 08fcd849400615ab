"""Delayed weight gradients: GEMMs that backward leaves until the schedule calls `backward_dw`.

Nothing waits for a weight's gradient before the step ends, so it can run behind a collective. Only
a GEMM that adds to `main_grad` is delayed. DDP's hook for the weight is delayed with it, since that
hook may start to reduce the bucket.
"""

import collections
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from megatron_npu.ops.main_grad import main_grad_of

_QUEUE = "delayed_work"


class DelayedWork:
    """What one layer's backward passes have left to do."""

    def __init__(self) -> None:
        self.queue: collections.deque[Callable[[], object]] = collections.deque()

    def accept(self, weights: Iterable[Tensor], is_on: bool) -> None:
        """Say in forward whether the gradients of these weights are to be delayed."""
        for weight in weights:
            if (main_grad := main_grad_of(weight)) is not None:
                vars(main_grad)[_QUEUE] = self if is_on else None

    @torch.no_grad()
    def run(self) -> None:
        while self.queue:
            self.queue.popleft()()


def now_or_later(main_grad: Tensor, add_to_it: Callable[[], object]) -> None:
    """Add a gradient to `main_grad`, or leave that to its layer's `backward_dw`."""
    if (work := vars(main_grad).get(_QUEUE)) is None:
        add_to_it()
    else:
        work.queue.append(add_to_it)


def is_pending(weight: Tensor) -> bool:
    return (work := _work_of(weight)) is not None and bool(work.queue)


def finish(weights: Iterable[Tensor]) -> None:
    """Compute whatever is still delayed for these weights."""
    for work in filter(None, map(_work_of, weights)):
        work.run()


def _work_of(weight: Tensor) -> DelayedWork | None:
    return getattr(vars(weight).get("main_grad"), _QUEUE, None)


def afterwards(weight: Tensor, hook: Callable[[], object]) -> None:
    """Run `hook` on the current stream, once the weight's pending gradient has been added."""
    stream = torch.cuda.current_stream()

    def on_its_stream() -> None:
        if stream != (writer := torch.cuda.current_stream()):
            stream.wait_stream(writer)
        with torch.cuda.stream(stream):
            hook()

    now_or_later(vars(weight)["main_grad"], on_its_stream)
