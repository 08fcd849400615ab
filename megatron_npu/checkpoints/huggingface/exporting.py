"""Convert a torch_dist checkpoint to a Hugging Face model, one tensor at a time."""

import contextlib
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_npu.checkpoints.formats.stored import (
    EMBEDDING,
    OUTPUT,
    StoredWeights,
    other_spellings,
)
from megatron_npu.checkpoints.huggingface.configs import arguments_of, config_of
from megatron_npu.checkpoints.huggingface.families import family_of
from megatron_npu.checkpoints.huggingface.family import Config
from megatron_npu.checkpoints.huggingface.folders import Source, write_json, write_shards
from megatron_npu.checkpoints.huggingface.inventory import check_inventory
from megatron_npu.checkpoints.huggingface.links import Link, with_progress
from megatron_npu.checkpoints.huggingface.lora import merged, write_peft_adapter
from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.data.tokenizer import TokenizerChoice
from megatron_npu.errors import CheckpointError
from megatron_npu.log import notice
from megatron_npu.settings.architecture import computed_by

_DROPOUTS = ("attention_dropout", "hidden_dropout")
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def export_model(path: Path, destination: Path, merge: bool, choice: TokenizerChoice) -> None:
    """Write a checkpoint's model and its tokenizer into an empty folder.

    An adapter is written in PEFT's format, or with `merge` added to its base as a whole model.
    """
    stored = StoredModel(path)
    dropouts = {name: stored.own.args.get(name, 0.0) for name in _DROPOUTS}
    config = config_of(
        stored.arguments | dropouts | _context_length(stored), stored.origin.get("config")
    )
    links = family_of(config).links(computed_by(stored.arguments))
    links = [_as_saved(link, stored.base) for link in links]
    _check_tensors(stored.base, links)

    tokenizer = stored.load_tokenizer(choice)
    if tokenizer is None:
        notice(f"{path} names no Hugging Face tokenizer. --tokenizer-name-or-path would add one.")
    else:
        tokenizer.save_pretrained(destination)
        if not stored.origin:
            config |= {name: getattr(tokenizer, name) for name in _SPECIAL_TOKENS}

    generation = _generation_config(stored, config, tokenizer)
    has_new_eos = generation != (stored.origin.get("generation") or {})
    if has_new_eos:
        config = config | {"eos_token_id": generation["eos_token_id"]}
    is_peft = stored.adapter and not merge
    if generation and (has_new_eos or not is_peft):
        write_json(destination / "generation_config.json", generation)
    if is_peft:
        write_peft_adapter(stored, links, destination)
        if has_new_eos:
            notice(
                "PEFT takes the base's generation config, which lacks this adapter's end of text. "
                f"Generate with eos_token_id={generation['eos_token_id']}, or convert with --merge."
            )
    else:
        _write_model(stored, config, links, destination)


def _context_length(stored: StoredModel) -> dict[str, int]:
    """Fine-tuning on short sequences does not shorten the context of a model with RoPE."""
    origin = stored.origin.get("config")
    if not origin or stored.arguments.get("position_embedding_type") not in ("rope", "yarn"):
        return {}
    lengths = (
        model.get("max_position_embeddings", 0)
        for model in (stored.arguments, arguments_of(origin, is_ours=True))
    )
    return {"max_position_embeddings": max(lengths)}


def _generation_config(stored: StoredModel, config: Config, tokenizer: Any) -> Config:
    """Return the published generation config, with the ends of text that the model has learned."""
    generation = stored.origin.get("generation") or {}
    known = generation.get("eos_token_id", config.get("eos_token_id"))
    known = known if isinstance(known, list) else [known]
    learned = [token for token in stored.eos_token_ids(tokenizer) if token not in known]
    if not (learned and stored.is_trained):
        return generation
    return generation | {"eos_token_id": [token for token in known if token is not None] + learned}


def _as_saved(link: Link, checkpoint: StoredWeights) -> Link:
    """Give a link the key in this checkpoint, since local layers save some norms differently."""
    saved = [key for key in (link.ours, *other_spellings(link.ours)) if key in checkpoint.shapes]
    return replace(link, ours=saved[0]) if saved else link


def _check_tensors(checkpoint: StoredWeights, links: list[Link]) -> None:
    found = dict(checkpoint.shapes)
    expected = {link.ours: (*link.counts, *link.shape) for link in links}
    for key in (EMBEDDING, OUTPUT):
        if key in found and key in expected:  # Megatron pads the vocabulary
            rows, *columns = found[key]
            found[key] = (min(rows, expected[key][0]), *columns)
    check_inventory(checkpoint.folder, found, expected)


def _write_model(stored: StoredModel, config: Config, links: list[Link], destination: Path) -> None:
    # Transformers has renamed this field. A config keeps the name that it came with.
    dtype_fields = [field for field in ("dtype", "torch_dtype") if field in config]
    for field in dtype_fields or ["torch_dtype"]:
        config = config | {field: str(stored.dtype).removeprefix("torch.")}
    write_json(destination / "config.json", config)
    _copy_own_code(stored.origin.get("name"), config, destination)
    model = computed_by(stored.arguments)
    absent = stored.origin.get("absent_copies", ())
    copies = {x: of for x, of in family_of(config).copies(model).items() if x not in absent}
    sources = {link.theirs[0]: link for link in links}
    links = links + [replace(sources[of], theirs=(copy,)) for copy, of in copies.items()]
    dtypes = {key: stored.base.dtype(key) for key in stored.base.shapes}
    sizes = {
        name: math.prod(shape) * dtypes[link.ours].itemsize
        for link in links
        for name, shape in zip(link.theirs, link.their_shapes, strict=True)
    }
    write_shards(destination, _tensors(stored, links), sum(sizes.values()), max(sizes.values()))


def _copy_own_code(name: str | None, config: Config, destination: Path) -> None:
    """Copy the files that a config's `auto_map` names, as Kimi-K2's does. None of them is run."""
    classes = [each for each in (config.get("auto_map") or {}).values() if isinstance(each, str)]
    modules = {each.partition(".")[0] for each in classes if "--" not in each}  # of another model
    for file in sorted(f"{module}.py" for module in modules if module.isidentifier()):
        path = None
        with contextlib.suppress(CheckpointError):
            path = Source(name or "").find(file)
        if path:
            shutil.copyfile(path, destination / file)
        else:
            notice(f"config.json names {file}, which is not in {name}. Copy it into the export.")


def _tensors(stored: StoredModel, links: list[Link]) -> Iterator[tuple[str, Tensor]]:
    """Read the weights as they are needed, under Hugging Face's names and without padding."""
    stacks: dict[str, Tensor] = {}
    for link in with_progress(links):
        tensor = stored.base.read(link.ours, link.index)[: link.shape[0]]
        parts = link.split(merged(stored, link, tensor))
        for name, shape, part in zip(link.theirs, link.their_shapes, parts, strict=True):
            if (place := link.place_in_theirs()) is None:
                yield name, part
                continue
            if name not in stacks:
                stacks[name] = part.new_empty(shape)
            index, is_last = place
            stacks[name][index] = part
            if is_last:
                yield name, stacks.pop(name)
