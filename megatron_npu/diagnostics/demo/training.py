"""Train the demo's model, test it and sample from it. Import this after `exec_adaptation()`."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor
from tqdm import tqdm

from megatron_npu.backends.groups import process_group
from megatron_npu.diagnostics import small_gpt
from megatron_npu.diagnostics.small_gpt import LENGTH, byte_losses

BATCH = 16
WARMUP_STEPS = 20
HELD_OUT_WINDOWS = 256


@dataclass(frozen=True)
class Result:
    """The outcome of the demo. The losses are in nats per byte."""

    first_loss: float
    last_loss: float
    held_out_loss: float
    tokens_per_second: float
    sample: str


def train(text: bytes, steps: int) -> Result:
    """Train on the first nine tenths of the text, and test on the rest."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    training, held_out = data.tensor_split([len(data) * 9 // 10])
    with process_group(), small_gpt.model_parallel():
        model = small_gpt.build_model()
        started = time.perf_counter()
        losses = list(_fit(model, _random_batches(training), steps))
        speed = steps * BATCH * LENGTH / (time.perf_counter() - started)
        model.eval()
        sample = _sample(model, prompt=held_out[:32])
        return Result(losses[0], losses[-1], _evaluate(model, held_out), speed, sample)


def _random_batches(data: Tensor) -> Iterator[Tensor]:
    windows = data.unfold(0, LENGTH + 1, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        yield windows[torch.randint(len(windows), (BATCH,), generator=generator)]


def _fit(model: DistributedDataParallel, batches: Iterator[Tensor], steps: int) -> Iterator[float]:
    losses = small_gpt.fit(model, batches, steps, WARMUP_STEPS)
    yield next(losses)  # the first step logs the start-up summary, which would break into the bar
    bar_format = "{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}"
    progress = tqdm(losses, initial=1, total=steps, bar_format=bar_format)
    for loss in progress:
        progress.set_postfix_str(f"loss {loss:.2f}", refresh=False)
        yield loss


@torch.no_grad()
def _evaluate(model: DistributedDataParallel, data: Tensor) -> float:
    """Return the mean loss over windows that are spread evenly through `data`."""
    windows = data.unfold(0, LENGTH + 1, LENGTH)
    spread = windows[:: math.ceil(len(windows) / HELD_OUT_WINDOWS)]
    return torch.cat([byte_losses(model, batch) for batch in spread.split(BATCH)]).mean().item()


@torch.no_grad()
def _sample(
    model: DistributedDataParallel, prompt: Tensor, length: int = 240, temperature: float = 0.7
) -> str:
    tokens = prompt.tolist()
    generator = torch.Generator().manual_seed(0)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-LENGTH:]]).cuda(), None, None)[0, -1].cpu()
        tokens.append(int((logits / temperature).softmax(-1).multinomial(1, generator=generator)))
    # Sampled bytes must not be able to drive the terminal.
    text = bytes(tokens).decode(errors="replace")
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
