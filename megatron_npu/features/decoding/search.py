"""Choose tokens: greedily, by sampling, or by beam search.

Every rank of the model has the same logits, so each makes the same choices for itself.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_npu.errors import OptionError
from megatron_npu.features.decoding.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How tokens are chosen. The names and the defaults are those of Transformers."""

    max_new_tokens: int = 128
    eos_token_ids: Collection[int] = ()
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    seed: int | None = None
    num_beams: int = 1

    def __post_init__(self) -> None:
        shapes_sampling = (self.temperature, self.top_k, self.top_p) != (1, 50, 1)
        if min(self.max_new_tokens, self.num_beams) < 1:
            raise OptionError("max_new_tokens and num_beams must be 1 or more.")
        if not 0 < self.temperature < math.inf:
            raise OptionError("temperature must be above 0.")
        if self.top_k < 0:
            raise OptionError("top_k must be 0, for no limit, or more.")
        if not 0 < self.top_p <= 1:
            raise OptionError("top_p must be above 0, and at most 1.")
        if shapes_sampling and not self.do_sample:
            raise OptionError("temperature, top_k and top_p need do_sample.")
        if self.do_sample and self.num_beams != 1:
            raise OptionError("do_sample and num_beams exclude each other.")


def generate(model: Any, prompt: Sequence[int], **settings: Any) -> list[int]:
    """Return the tokens that follow the prompt, with the EOS if one comes.

    Call it on all of the model's ranks. `settings` are the fields of `Settings`.
    """
    return list(stream(model, prompt, **settings))


def stream(model: Any, prompt: Sequence[int], **settings: Any) -> Iterator[int]:
    """Yield the tokens of `generate` one by one. Beam search knows them only at its end."""
    chosen = Settings(**settings)
    decoder = Decoder(model, chosen.num_beams, len(prompt) + chosen.max_new_tokens - 1)
    _check(prompt, decoder)
    if chosen.num_beams > 1:
        return _beam_search(decoder, torch.as_tensor(prompt).repeat(chosen.num_beams, 1), chosen)
    return (token for _, token in _one_by_one(decoder, [prompt], chosen))


def generate_batch(
    model: Any, prompts: Sequence[Sequence[int]], **settings: Any
) -> list[list[int]]:
    """Return what `generate` does for each prompt. Without beams, they run as one batch."""
    chosen = Settings(**settings)
    if chosen.num_beams > 1:
        return [generate(model, prompt, **settings) for prompt in prompts]
    decoder = Decoder(model, len(prompts), max(map(len, prompts)) + chosen.max_new_tokens - 1)
    for prompt in prompts:
        _check(prompt, decoder)
    results: list[list[int]] = [[] for _ in prompts]
    for row, token in _one_by_one(decoder, prompts, chosen):
        results[row].append(token)
    return results


def _check(prompt: Sequence[int], decoder: Decoder) -> None:
    if not (len(prompt) and 0 <= min(prompt) <= max(prompt) < decoder.vocabulary):
        raise OptionError(f"A prompt is one or more token ids below {decoder.vocabulary}.")


def _one_by_one(
    decoder: Decoder, prompts: Sequence[Sequence[int]], settings: Settings
) -> Iterator[tuple[int, int]]:
    """Yield each new token with its row.

    All rows are at one position, so none needs padding or a mask. They start at the end of the
    shortest prompt, and a longer one is fed its own tokens until it has ended too.
    """
    random = _generator(settings.seed) if settings.do_sample else None
    position = min(map(len, prompts))
    tokens = torch.stack([torch.as_tensor(prompt[:position]) for prompt in prompts])
    going_on = set(range(len(prompts)))
    while going_on:
        all_logits, tokens = decoder(tokens), tokens[:, -1:].clone()
        for row in sorted(going_on):
            prompt, logits = prompts[row], all_logits[row]
            if position < len(prompt):
                tokens[row] = prompt[position]
                continue
            token = int(_sample(logits, settings, random) if random else logits.argmax())
            tokens[row] = token
            yield row, token
            is_full = position + 1 == len(prompt) + settings.max_new_tokens
            if is_full or token in settings.eos_token_ids:
                going_on.remove(row)
        position += 1


def _generator(seed: int | None) -> torch.Generator:
    """Return a generator with the same state on all the model's ranks."""
    if seed is None:
        drawn = torch.randint(2**31 - 1, (1,), dtype=torch.int32).cuda()
        dist.all_reduce(drawn, dist.ReduceOp.MAX, parallel_state.get_model_parallel_group())
        seed = int(drawn)
    return torch.default_generator.clone_state().manual_seed(seed)


def probabilities(logits: Tensor, settings: Settings) -> Tensor:
    """Return each token's probability under the temperature, `top_k` and `top_p`."""
    ranked, tokens = (logits / settings.temperature).sort(descending=True)
    kept = ranked[: settings.top_k or None].softmax(0)
    if settings.top_p < 1:
        kept = kept[kept.cumsum(0) - kept < settings.top_p]
    return torch.zeros_like(logits).index_copy(0, tokens[: len(kept)], kept / kept.sum())


def _sample(logits: Tensor, settings: Settings, random: torch.Generator) -> Tensor:
    return torch.multinomial(probabilities(logits, settings), 1, generator=random)


def _beam_search(decoder: Decoder, tokens: Tensor, settings: Settings) -> Iterator[int]:
    """Yield the best beam's tokens. As in Transformers, a beam scores its mean log-probability."""
    width, ends = settings.num_beams, settings.eos_token_ids
    beams: list[list[int]] = [[]] * width
    finished: list[tuple[float, list[int]]] = []
    scores = torch.tensor([0.0] + [-math.inf] * (width - 1))
    for length in range(1, settings.max_new_tokens + 1):
        totals = (scores[:, None] + decoder(tokens).log_softmax(1)).flatten()
        best, places = totals.topk(min(width * (1 + max(len(ends), 1)), len(totals)))
        going_on = []
        for rank, (score, place) in enumerate(zip(best.tolist(), places.tolist(), strict=True)):
            row, token = divmod(place, decoder.vocabulary)
            if token not in ends and length < settings.max_new_tokens:
                going_on.append((score, row, token))
            elif rank < width:
                finished.append((score / length, [*beams[row], token]))
        finished = sorted(finished, reverse=True)[:width]
        if not going_on or (len(finished) == width and going_on[0][0] / length <= finished[-1][0]):
            break
        beams = [[*beams[row], token] for _, row, token in going_on[:width]]
        scores, rows, last = map(torch.tensor, zip(*going_on[:width], strict=True))
        decoder.reorder(rows)
        tokens = last[:, None]
    yield from finished[0][1]
