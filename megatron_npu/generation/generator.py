"""A checkpoint and its tokenizer, from text to text."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megatron_npu import backends
from megatron_npu.backends.groups import init_process_group
from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import OptionError
from megatron_npu.features.decoding import search
from megatron_npu.generation.loading import load_model


@dataclass(frozen=True)
class Generator:
    model: Any
    tokenizer: Any
    eos_token_ids: tuple[int, ...]

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | os.PathLike[str],
        *,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        dtype: torch.dtype | None = None,
        tokenizer_name_or_path: str | None = None,
        trust_remote_code: bool = False,
    ) -> "Generator":
        """Sets up the process groups, unless they are there. The CPU's default dtype is fp32."""
        stored = StoredModel(Path(checkpoint))
        flags = stored.tokenizer_flags
        if tokenizer_name_or_path:
            flags = argparse.Namespace(tokenizer_name_or_path=tokenizer_name_or_path)
        if flags is None:
            raise OptionError(f"{checkpoint} has no tokenizer. Give tokenizer_name_or_path.")
        flags.trust_remote_code = trust_remote_code
        tokenizer = load_tokenizer(flags)
        _set_up_groups(tensor_model_parallel_size, pipeline_model_parallel_size)
        usual = torch.float32 if backends.activate().name == "cpu" else stored.dtype
        ends = (stored.origin.get("generation") or {}).get("eos_token_id")
        ends = tokenizer.eos_token_id if ends is None else ends
        ends = ends if isinstance(ends, list) else [ends]
        return cls(load_model(stored, dtype or usual), tokenizer, (*{*ends} - {None},))

    def generate(self, prompt: str, *, chat: bool = False, **settings: Any) -> str:
        """The text that follows. With `chat`, the prompt is a user's turn in the chat template."""
        return "".join(self.stream(prompt, chat=chat, **settings))

    def stream(self, prompt: str, *, chat: bool = False, **settings: Any) -> Iterator[str]:
        """Like `generate`, piece by piece."""
        if chat and not self.tokenizer.chat_template:
            raise OptionError("This tokenizer has no chat template. Leave chat out.")
        if chat:
            turns = [{"role": "user", "content": prompt}]
            prompt = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True
            )
        tokens = self.tokenizer(prompt, add_special_tokens=not chat).input_ids
        if not tokens:
            raise OptionError("The prompt is empty.")
        settings.setdefault("eos_token_ids", self.eos_token_ids)
        # Decoded with the prompt, since a token's text can depend on those before it.
        shown = len(text := self._decode(tokens))
        for token in search.stream(self.model, list(tokens), **settings):
            tokens.append(token)
            if not (text := self._decode(tokens)).endswith("\ufffd"):  # half of a character
                yield text[shown:]
                shown = len(text)
        yield text[shown:]

    def _decode(self, tokens: list[int]) -> str:
        plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return self.tokenizer.decode(tokens, **plainly)


def _set_up_groups(tensor_ranks: int, stages: int) -> None:
    if parallel_state.model_parallel_is_initialized():
        return
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if tensor_ranks * stages != world or stages < 1:
        raise OptionError(
            f"{tensor_ranks} tensor ranks in {stages} stages need {tensor_ranks * stages} "
            f"processes, and there are {world}. Launch that many with torchrun."
        )
    if not dist.is_initialized():
        init_process_group()
    parallel_state.initialize_model_parallel(tensor_ranks, stages)
    tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed() % 2**31)
