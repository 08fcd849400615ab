"""Load a model, continue one prompt and shut down, as `megatron-npu generate` does."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_npu.features.decoding import search
from megatron_npu.generation.generator import Generator


def continue_prompt(
    checkpoint: Path,
    prompt: str,
    *,
    chat: bool,
    settings: Mapping[str, Any],
    dtype: str | None,
    **loading: Any,
) -> Iterator[str]:
    """Yield the text that follows the prompt in pieces, and then destroy the process group.

    `settings` are those of `Generator.stream`, and `loading` those of `Generator.from_pretrained`.
    Every rank must run this to its end.
    """
    search.Settings(**settings)  # refuses bad settings now, as loading the model takes long
    generator = Generator.from_pretrained(
        checkpoint, dtype=getattr(torch, dtype) if dtype else None, **loading
    )
    yield from generator.stream(prompt, chat=chat, **settings)
    torch.distributed.destroy_process_group()
