"""Read a Hugging Face model under Megatron's keys, as if it had been converted."""

import itertools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.checkpoints.formats import origin
from megatron_npu.checkpoints.formats.stored import EMBEDDING, Index, StoredWeights
from megatron_npu.checkpoints.formats.torch_dist import Reader, is_tracked
from megatron_npu.checkpoints.huggingface import quantization
from megatron_npu.checkpoints.huggingface.configs import arguments_of
from megatron_npu.checkpoints.huggingface.families import family_of
from megatron_npu.checkpoints.huggingface.family import Config
from megatron_npu.checkpoints.huggingface.folders import Region, Source
from megatron_npu.checkpoints.huggingface.inventory import check_inventory
from megatron_npu.checkpoints.huggingface.links import EVERYTHING, Link, Shape
from megatron_npu.checkpoints.huggingface.modules import LM_HEAD
from megatron_npu.errors import CheckpointError
from megatron_npu.log import notice
from megatron_npu.settings.architecture import FIELD_NAMES, Architecture, computed_by

# Older files hold these constants beside the weights.
_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")


def has_config(folder: str | Path | None) -> bool:
    """Whether a folder has a config.json, and is no run of Megatron's."""
    if not folder or is_tracked(folder):
        return False
    return Path(folder, "config.json").is_file()


def holds_model(folder: str | Path | None) -> bool:
    """Whether it has weights too, since any project may have a config.json."""
    patterns = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin")
    return has_config(folder) and any(any(Path(str(folder)).glob(each)) for each in patterns)


def open_weights(path: Path) -> StoredWeights:
    """Open a Hugging Face folder or a torch_dist checkpoint."""
    return HuggingFaceReader(str(path)) if holds_model(path) else Reader(path)


def arguments_in(folder: Path) -> dict[str, Any]:
    """Return what a checkpoint of this folder's model would save. Its config.json is enough."""
    if holds_model(folder):
        return HuggingFaceReader(str(folder)).args
    source = Source(str(folder))
    config = _of_the_plain_text_model(source.config)
    return _arguments_to_save(source, config, arguments_of(config), [])


def tokenizer_in(source: Source) -> str | None:
    """Return the name by which the model's own tokenizer loads, if it has one."""
    return source.name if any(map(source.find, origin.TOKENIZER_FILES)) else None


class HuggingFaceReader(StoredWeights):
    """A folder, or a model on the Hub, whose files hold exactly the tensors of its config."""

    def __init__(self, name: str) -> None:
        self.source, self.folder = Source(name), Path(name)
        config = _of_the_plain_text_model(self.source.config)
        arguments, family = arguments_of(config), family_of(config)
        self._tensors = quantization.Tensors(self.source)
        if method := self._tensors.method:
            notice(f"The {method} weights of {name} are dequantized to bf16.")
        self._stored_names = self._names_of_the_text_model(family.text_prefixes)
        if unused := [x for x in self._stored_names if x.startswith(family.unused_prefix or " ")]:
            notice(f"The {len(unused)} tensors {family.unused_prefix}* of {name} are left out.")
            self._stored_names = {k: v for k, v in self._stored_names.items() if k not in unused}
        if layers := arguments.get("mtp_num_layers"):
            first = family.layer_prefix.format(arguments["num_layers"])
            if not any(each.startswith(first) for each in self._stored_names):
                notice(f"{name} has no weights for its {layers} MTP layers, so they are left out.")
                del arguments["mtp_num_layers"]
        model = computed_by(arguments)
        self.links = family.links(model)
        self._check_tensors(is_tied=not model["untie_embeddings_and_output_weights"])
        absent = self._check_copies(family.copies(model))
        self.args = _arguments_to_save(self.source, config, arguments, absent)
        self.shapes = {link.ours: (*link.counts, *link.shape) for link in self.links}
        self._links = {(link.ours, link.index): link for link in self.links}
        self._first_links = {link.ours: link for link in self.links if not any(link.index)}

    def dtype(self, key: str) -> torch.dtype:
        return self.read_link(self._first_links[key], slice(0, 1)).dtype

    def read(self, key: str, index: Index = ()) -> Tensor:
        if (key, index) in self._links:
            return self.read_link(self._links[key, index])
        count = self.shapes[key][len(index)]
        return torch.stack([self.read(key, (*index, each)) for each in range(count)])

    def read_link(
        self, link: Link, rows: slice = EVERYTHING, columns: slice = EVERYTHING
    ) -> Tensor:
        """Return one of Megatron's tensors, or some of its rows and columns."""
        return link.read(self._read, rows, columns)

    def _read(self, name: str, region: Region = ()) -> Tensor:
        return self._tensors.read(self._stored_names[name], region)

    def _names_of_the_text_model(self, prefixes: dict[str, str]) -> dict[str, str]:
        """Return the name in the files of each tensor, which a multimodal model may extend."""
        stored = [name for name in self._tensors.shapes if not _BUFFERS.search(name)]
        if "text_config" not in self.source.config:
            return {name: name for name in stored}
        names = {
            plain + name.removeprefix(prefix): name
            for name, (prefix, plain) in itertools.product(stored, prefixes.items())
            if name.startswith(prefix)
        }
        if others := len(stored) - len(names):
            notice(f"Only the text model of {self.source.name} is read, and not {others} tensors.")
        return names

    def _check_tensors(self, is_tied: bool) -> None:
        """Refuse files that lack a tensor of the model's, or that have one more.

        The files may leave out the base model's prefix, such as `transformer.`. Those of a model
        with tied embeddings may hold the one weight under either name, or under both.
        """
        self._expected: dict[str, Shape] = {}
        for link in self.links:
            self._expected.update(zip(link.theirs, link.their_shapes, strict=True))
        embedding = next(link.theirs[0] for link in self.links if link.ours == EMBEDDING)
        prefix = embedding.partition(".")[0] + "."
        names = self._stored_names = {
            prefix + name if prefix + name in self._expected else name: stored
            for name, stored in self._stored_names.items()
        }
        if is_tied and LM_HEAD in names:
            names.setdefault(embedding, names[LM_HEAD])
            if not torch.equal(self._read(LM_HEAD), self._read(embedding)):
                raise CheckpointError(
                    f"{LM_HEAD} differs from {embedding}. In config.json, untie the word "
                    "embeddings."
                )
            del names[LM_HEAD]

    def _check_copies(self, copies: dict[str, str]) -> list[str]:
        """Return those of the family's copies of a tensor that these files leave out."""
        found = {name: self._tensors.shapes[stored] for name, stored in self._stored_names.items()}
        present = {copy: original for copy, original in copies.items() if copy in found}
        shapes = {copy: self._expected[original] for copy, original in present.items()}
        check_inventory(self.source.name, found, self._expected | shapes)
        for copy, original in present.items():
            sample = (slice(None, None, 97),)  # since every rank of a run comes by
            if not torch.equal(self._read(copy, sample), self._read(original, sample)):
                notice(f"{copy} differs from {original}, which Megatron uses in its place.")
        return sorted(copies.keys() - present.keys())


def _of_the_plain_text_model(config: Config) -> Config:
    """Return a config without its quantization, and without what surrounds its text model."""
    quantization.method_of(config)
    plain = {key: value for key, value in config.items() if key != quantization.FIELD or not value}
    return family_of(plain).text_config(plain)


def _arguments_to_save(
    source: Source, config: Config, arguments: Architecture, absent_copies: list[str]
) -> dict[str, Any]:
    """The model's arguments, and those that `--use-checkpoint-args` expects of any checkpoint."""
    saved, model = dict(arguments), computed_by(arguments)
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
        origin.ARGUMENT: origin.record(
            source.name, config, generation, absent_copies, "text_config" in source.config
        ),
    }
