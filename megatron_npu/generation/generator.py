"""Generate text from text, with a checkpoint's model and its tokenizer."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel

from megatron_npu import backends
from megatron_npu.backends.groups import init_process_group
from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.data.chat import Conversation
from megatron_npu.data.chat_template import ChatTemplate
from megatron_npu.data.tokenizer import TokenizerChoice
from megatron_npu.errors import OptionError
from megatron_npu.features.decoding import search
from megatron_npu.generation.loading import expert_tensor_ranks, load_model

_BATCHES_SORTED_AT_ONCE = 16


@dataclass(frozen=True)
class Generator:
    """This rank's part of a model, with its tokenizer and the tokens that end a text.

    Under tensor or pipeline parallelism, every rank makes the same calls and gets the same text.
    """

    model: GPTModel
    tokenizer: Any  # one of Transformers', which is an optional dependency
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
        """Load a torch_dist checkpoint, a Hugging Face folder, or an adapter with its base.

        This sets up Megatron's process groups, unless they exist. The default dtype is the
        checkpoint's, except on the CPU, where it is fp32.
        """
        stored = StoredModel(Path(checkpoint))
        choice = TokenizerChoice(tokenizer_name_or_path, trust_remote_code)
        tokenizer = stored.load_tokenizer(choice)
        if tokenizer is None:
            raise OptionError(f"{checkpoint} has no tokenizer. Give tokenizer_name_or_path.")
        _set_up_groups(stored, tensor_model_parallel_size, pipeline_model_parallel_size)
        default_dtype = torch.float32 if backends.activate().name == "cpu" else stored.dtype
        model = load_model(stored, dtype or default_dtype)
        return cls(model, tokenizer, tuple(stored.eos_token_ids(tokenizer)))

    def generate(self, prompt: str, *, chat: bool = False, **settings: Any) -> str:
        """Return the text that follows. With `chat`, the prompt is a user's turn in a chat."""
        return "".join(self.stream(prompt, chat=chat, **settings))

    def generate_many(
        self,
        prompts: Sequence[str | Conversation],
        *,
        batch_size: int = 8,
        chat: bool = False,
        enable_thinking: bool | None = None,
        **settings: Any,
    ) -> Iterator[str]:
        """Yield the text that follows each prompt. Prompts of like length run in one batch."""
        settings.setdefault("eos_token_ids", self.eos_token_ids)
        encoded = [self._encode(prompt, chat, enable_thinking) for prompt in prompts]
        for first in range(0, len(encoded), at_once := _BATCHES_SORTED_AT_ONCE * batch_size):
            numbers = range(len(encoded))[first : first + at_once]
            by_length, new = sorted(numbers, key=lambda n: len(encoded[n])), dict[int, list[int]]()
            for start in range(0, len(by_length), batch_size):
                rows = by_length[start : start + batch_size]
                results = search.generate_batch(self.model, [encoded[n] for n in rows], **settings)
                new.update(zip(rows, results, strict=True))
                if settings.get("seed") is not None:  # or each batch would draw the same numbers
                    settings["seed"] += 1
            for n in numbers:
                yield self._decode(encoded[n] + new[n])[len(self._decode(encoded[n])) :]

    def stream(
        self,
        prompt: str,
        *,
        chat: bool = False,
        enable_thinking: bool | None = None,
        **settings: Any,
    ) -> Iterator[str]:
        """Yield the text of `generate` piece by piece, as its tokens are chosen."""
        tokens = self._encode(prompt, chat, enable_thinking)
        settings.setdefault("eos_token_ids", self.eos_token_ids)
        # New tokens are decoded with the prompt, since a token's text can depend on those before.
        text = self._decode(tokens)
        shown = len(text)
        for token in search.stream(self.model, list(tokens), **settings):
            tokens.append(token)
            text = self._decode(tokens)
            if not text.endswith("\ufffd"):  # which stands for a character that is incomplete
                yield text[shown:]
                shown = len(text)
        yield text[shown:]

    def _encode(self, prompt: str | Conversation, chat: bool, thinks: bool | None) -> list[int]:
        if chat and isinstance(prompt, str):
            prompt = Conversation([{"role": "user", "content": prompt}])
        if isinstance(prompt, str):
            if thinks is not None:
                raise OptionError("enable_thinking is for the chat template, so it needs chat.")
            tokens = self.tokenizer(prompt).input_ids
        elif not self.tokenizer.chat_template:
            raise OptionError("This tokenizer has no chat template. Leave chat out.")
        else:  # a chat template writes its own special tokens
            template = ChatTemplate(self.tokenizer, thinks)
            if prompt.tools and "tools" in template.left_out:
                raise OptionError(
                    "This model's chat template does not write tools. Leave them out."
                )
            text = template.prompt(*prompt)
            tokens = self.tokenizer(text, add_special_tokens=False).input_ids
        if not tokens:
            raise OptionError("The prompt is empty.")
        return tokens

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def _set_up_groups(stored: StoredModel, tensor_ranks: int, stages: int) -> None:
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
    parallel_state.initialize_model_parallel(
        tensor_ranks, stages, expert_tensor_parallel_size=expert_tensor_ranks(stored)
    )
    tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed() % 2**31)
