"""What a model family has to say so that its models convert in both directions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, Protocol

from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.checkpoints.layer_keys import place_of_layer
from megatron_npu.errors import CheckpointError, UnsupportedError
from megatron_npu.extras import require
from megatron_npu.settings.architecture import Architecture

# The content of a config.json.
Config = dict[str, Any]

TANH_GELU: Architecture = {"gelu_tanh": True}
# Megatron's fusion of the bias and GELU computes the tanh form.
EXACT_GELU: Architecture = {"gelu_tanh": False, "bias_gelu_fusion": False}

_COMMON_FIELDS = {"valid_vocab_size": "vocab_size"}
_COMMON_NEGATED_FIELDS = {"untie_embeddings_and_output_weights": "tie_word_embeddings"}


class ParsedConfig(Protocol):
    """A config of Transformers', which has an attribute for each field, defaults included."""

    def __getattr__(self, field: str) -> Any: ...


def refuse(field: str, value: object) -> NoReturn:
    """Refuse a model because of one field of its config.json."""
    raise UnsupportedError(f"config.json sets {field} to {value!r}, which we do not implement.")


class Family(ABC):
    """One of Transformers' architectures: its config, what we refuse of it, and its weights.

    The tables serve both directions. For a setting that no table can express, override both
    `read_config` and `write_config`. An export reads back the config that it is about to write, so
    `write_config` need not check that the family can express the model.
    """

    # As config.json has them in `model_type` and in `architectures`.
    model_type: ClassVar[str]
    class_name: ClassVar[str]
    # Megatron's arguments that are the same in all models of the family.
    fixed_arguments: ClassVar[Architecture]
    # For each other argument, the field of config.json that has its value, or the opposite value.
    fields: ClassVar[Mapping[str, str]]
    negated_fields: ClassVar[Mapping[str, str]] = {}
    # The field that names the activation, if any does, and the arguments for each accepted name.
    # An export writes the first name that fits.
    activation_field: ClassVar[str | None] = None
    activations: ClassVar[Mapping[str, Architecture]] = {}
    # Fields that are refused at any other value than this one.
    required_values: ClassVar[Mapping[str, object]] = {}
    # The start of the names in a decoder layer, with `{}` in the place of the layer's number.
    layer_prefix: ClassVar[str]

    def __init__(self, order: int = 100) -> None:
        """A model that fits several families is exported as the one with the lowest `order`.

        The default puts a new family after those that set one, so that it takes no model from them.
        """
        self.order = order

    def parse(self, config: Config) -> ParsedConfig:
        """Let Transformers read a config.json, as it knows the defaults and the older names."""
        invalid = require("huggingface_hub.errors").StrictDataclassError
        try:
            return require("transformers").CONFIG_MAPPING[self.model_type].from_dict(dict(config))
        except (TypeError, ValueError, KeyError, invalid) as error:
            raise CheckpointError(f"Transformers refuses this config.json: {error}") from None

    def check_config(self, config: ParsedConfig) -> None:
        """Refuse a model that is quantized, or that departs from `required_values`."""
        for field, required in {"quantization_config": None, **self.required_values}.items():
            value = getattr(config, field, required)
            if (value or None) != (required or None):  # None, False, 0 and [] all mean "off"
                refuse(field, value)

    def read_config(self, config: ParsedConfig) -> Architecture:
        """Return Megatron's arguments for the model that a config describes."""
        arguments = dict(self.fixed_arguments)
        for name, field in {**_COMMON_FIELDS, **self.fields}.items():
            if (value := getattr(config, field, None)) is not None:
                arguments[name] = value
        for name, field in {**_COMMON_NEGATED_FIELDS, **self.negated_fields}.items():
            if (value := getattr(config, field, None)) is not None:
                arguments[name] = not value
        if self.activation_field:
            activation = getattr(config, self.activation_field)
            if activation not in self.activations:
                refuse(self.activation_field, activation)
            arguments |= self.activations[activation]
        arguments.setdefault("ffn_hidden_size", 4 * arguments["hidden_size"])
        return arguments

    def write_config(self, arguments: Architecture, config: Config) -> None:
        """Set the fields of `config` from Megatron's arguments, all but the activation.

        `config` starts as that of the model's Hugging Face origin, if it had one in this family.
        """
        config["model_type"] = self.model_type
        config["architectures"] = [self.class_name]
        for name, field in {**self.fields, **_COMMON_FIELDS}.items():
            if name in arguments:
                config[field] = arguments[name]
        for name, field in {**self.negated_fields, **_COMMON_NEGATED_FIELDS}.items():
            if name in arguments:
                config[field] = not arguments[name]

    @abstractmethod
    def outer_links(self, model: Architecture) -> list[Link]:
        """The weights outside the decoder's layers, under their full names."""

    @abstractmethod
    def layer_links(self, model: Architecture, layer: int) -> list[Link]:
        """The weights of one decoder layer, without the layer's prefix on either side."""

    def links(self, model: Architecture) -> list[Link]:
        """All weights of a model, which is given as `architecture.computed_by` returns it."""
        links = list(self.outer_links(model))
        for layer in range(model["num_layers"]):
            place, their_prefix = place_of_layer(model, layer), self.layer_prefix.format(layer)
            for link in self.layer_links(model, layer):
                placed = replace(
                    link,
                    ours=place.prefix + link.ours,
                    theirs=tuple(their_prefix + name for name in link.theirs),
                    index=(*place.index, *link.index),
                    counts=(*place.counts, *link.counts),
                )
                links.append(placed)
        return links
