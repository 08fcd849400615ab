"""From a Hugging Face model to a torch_dist checkpoint."""

import argparse
import re
from pathlib import Path

import torch
from tqdm import tqdm

from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.torch_dist import Writer
from megatron_npu.checkpoints.huggingface.configs import arguments_of, family_of
from megatron_npu.checkpoints.huggingface.folders import Source
from megatron_npu.checkpoints.huggingface.inventory import check_inventory
from megatron_npu.checkpoints.huggingface.links import Link, links
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.errors import CheckpointError
from megatron_npu.log import notice
from megatron_npu.settings.architecture import FIELD_NAMES, computed_by

# Older files hold these constants beside the weights.
_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")
_HEAD = "lm_head.weight"


def import_model(name: str, destination: Path, args: argparse.Namespace) -> None:
    source = Source(name)
    arguments = arguments_of(source.config)
    model = computed_by(arguments)
    table = list(links(family_of(source.config).names, model))
    stored = _check_tensors(source, table, is_tied=not model["untie_embeddings_and_output_weights"])
    _copy_tokenizer(source, destination / origin.TOKENIZER, args)

    writer = Writer(destination)
    for link in tqdm(table, unit="tensor", disable=None):
        tensor = link.join([source.read(stored[part]) for part in link.theirs])
        if not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise CheckpointError(
                f"{link.theirs[0]} is {tensor.dtype}. Dequantize the model first."
            )
        writer.write(link.ours, tensor, link.place, link.counts)
    writer.finish(
        arguments
        | {FIELD_NAMES[name]: arguments[name] for name in FIELD_NAMES.keys() & arguments.keys()}
        | {name: model[name] for name in ("kv_channels", "num_query_groups", "swiglu")}
        | {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
        | {"padded_vocab_size": model["valid_vocab_size"], "ckpt_format": "torch_dist"}
        | {
            origin.ARGUMENT: origin.record(
                name, source.config, source.json("generation_config.json")
            )
        }
    )


def _check_tensors(source: Source, table: list[Link], is_tied: bool) -> dict[str, str]:
    """Return each tensor's name in the files, which may leave the base model's prefix out."""
    expected = {n: s for link in table for n, s in zip(link.theirs, link.their_shapes, strict=True)}
    embedding, shapes = table[0].theirs[0], source.shapes()
    prefix = embedding.partition(".")[0] + "."
    stored = {
        prefix + name if prefix + name in expected else name: name
        for name in shapes
        if not _BUFFERS.search(name)
    }
    if is_tied and _HEAD in stored:
        head = stored.pop(_HEAD)
        if not torch.equal(source.read(head), source.read(stored.setdefault(embedding, head))):
            raise CheckpointError(
                f"{_HEAD} differs from {embedding}. In config.json, untie the word embeddings."
            )
    check_inventory(source.name, {name: shapes[key] for name, key in stored.items()}, expected)
    return stored


def _copy_tokenizer(source: Source, folder: Path, args: argparse.Namespace) -> None:
    files = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "tokenizer.model")
    if not (args.tokenizer_name_or_path or any(map(source.find, files))):
        notice(f"{source.name} has no tokenizer, so the checkpoint has none.")
        return
    args.tokenizer_name_or_path = args.tokenizer_name_or_path or source.name
    load_tokenizer(args).save_pretrained(folder)
