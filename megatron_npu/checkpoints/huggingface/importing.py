"""Convert a Hugging Face model to a torch_dist checkpoint, one tensor at a time."""

import re
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.torch_dist import Writer
from megatron_npu.checkpoints.huggingface.configs import arguments_of
from megatron_npu.checkpoints.huggingface.families import family_of
from megatron_npu.checkpoints.huggingface.folders import Source
from megatron_npu.checkpoints.huggingface.inventory import check_inventory
from megatron_npu.checkpoints.huggingface.links import Link, Shape
from megatron_npu.checkpoints.huggingface.modules import LM_HEAD
from megatron_npu.checkpoints.model import EMBEDDING
from megatron_npu.data.tokenizer import TokenizerChoice
from megatron_npu.errors import CheckpointError
from megatron_npu.log import notice
from megatron_npu.settings.architecture import FIELD_NAMES, Architecture, computed_by

# Older files hold these constants beside the weights.
_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "tokenizer.model")


def import_model(name: str, destination: Path, tokenizer: TokenizerChoice) -> None:
    """Write the model of a Hugging Face folder, or of a name on the Hub, into an empty folder."""
    source = Source(name)
    arguments = arguments_of(source.config)
    model = computed_by(arguments)
    links = family_of(source.config).links(model)
    is_tied = not model["untie_embeddings_and_output_weights"]
    stored_names = _find_tensors(source, links, is_tied)
    _copy_tokenizer(source, destination / origin.TOKENIZER, tokenizer)

    writer = Writer(destination)
    for link in tqdm(links, unit="tensor", disable=None):
        tensor = link.join([source.read(stored_names[part]) for part in link.theirs])
        if not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise CheckpointError(
                f"{link.theirs[0]} is {tensor.dtype}. Dequantize the model first."
            )
        writer.write(link.ours, tensor, link.index, link.counts)
    writer.finish(_arguments_to_save(source, arguments, model))


def _arguments_to_save(
    source: Source, arguments: Architecture, model: Architecture
) -> dict[str, Any]:
    """The model's arguments, and those that `--use-checkpoint-args` expects of any checkpoint."""
    saved = dict(arguments)
    for name, newer_name in FIELD_NAMES.items():  # so that each release finds its own spelling
        if name in arguments:
            saved[newer_name] = arguments[name]
    generation = source.json("generation_config.json")
    return saved | {
        "kv_channels": model["kv_channels"],
        "num_query_groups": model["num_query_groups"],
        "swiglu": model["swiglu"],
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "padded_vocab_size": model["valid_vocab_size"],
        "ckpt_format": "torch_dist",
        origin.ARGUMENT: origin.record(source.name, source.config, generation),
    }


def _find_tensors(source: Source, links: list[Link], is_tied: bool) -> dict[str, str]:
    """Check that the files hold exactly the model's tensors, and return each one's name in them.

    The files may leave out the base model's prefix, such as `transformer.`. Those of a model with
    tied embeddings may hold the one weight under either name, or under both.
    """
    expected: dict[str, Shape] = {}
    for link in links:
        expected.update(zip(link.theirs, link.their_shapes, strict=True))
    embedding = next(link.theirs[0] for link in links if link.ours == EMBEDDING)
    prefix = embedding.partition(".")[0] + "."

    shapes = source.shapes()
    stored_names = {}
    for stored in shapes:
        if not _BUFFERS.search(stored):
            name = prefix + stored if prefix + stored in expected else stored
            stored_names[name] = stored
    if is_tied and LM_HEAD in stored_names:
        head = stored_names.pop(LM_HEAD)
        stored_names.setdefault(embedding, head)
        if not torch.equal(source.read(head), source.read(stored_names[embedding])):
            raise CheckpointError(
                f"{LM_HEAD} differs from {embedding}. In config.json, untie the word embeddings."
            )
    found = {name: shapes[stored] for name, stored in stored_names.items()}
    check_inventory(source.name, found, expected)
    return stored_names


def _copy_tokenizer(source: Source, folder: Path, choice: TokenizerChoice) -> None:
    if not choice.name_or_path and any(source.find(name) for name in _TOKENIZER_FILES):
        choice = choice._replace(name_or_path=source.name)
    tokenizer = choice.load()
    if tokenizer is None:
        notice(f"{source.name} has no tokenizer, so the checkpoint has none.")
    else:
        tokenizer.save_pretrained(folder)
