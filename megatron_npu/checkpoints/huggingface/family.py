"""What a model family has to say so that its models convert in both directions."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, Protocol

from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.checkpoints.layer_keys import LayerPlace, place_of_layer
from megatron_npu.errors import CheckpointError, SetupError, UnsupportedError
from megatron_npu.extras import require
from megatron_npu.settings.architecture import Architecture

# The content of a config.json.
Config = dict[str, Any]

TANH_GELU: Architecture = {"gelu_tanh": True}
# Megatron's fusion of the bias and GELU computes the tanh form.
EXACT_GELU: Architecture = {"gelu_tanh": False, "bias_gelu_fusion": False}

_OF_THE_WHOLE_MODEL = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
_ALWAYS_REQUIRED = {"quantization_config": None, "is_causal": True}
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
    # Fields that the family need not read, since they change nothing or repeat another.
    known_fields: ClassVar[tuple[str, ...]] = ()
    # The start of the names of weights that Transformers ignores, and that we leave out too.
    unused_prefix: ClassVar[str | None] = None
    # The `model_type` whose config class Transformers has, if it is another.
    parsed_as: ClassVar[str | None] = None
    # The `model_type` of a multimodal model that holds one of this family's. For each start that
    # the names of those weights may have there, the start that they have here.
    multimodal_type: ClassVar[str | None] = None
    text_prefixes: ClassVar[dict[str, str]] = {}
    # The start of the names in a decoder layer, with `{}` in the place of the layer's number.
    layer_prefix: ClassVar[str]

    def __init__(self, order: int = 100) -> None:
        """A model that fits several families is exported as the one with the lowest `order`.

        The default puts a new family after those that set one, so that it takes no model from them.
        """
        self.order = order

    def text_config(self, config: Config) -> Config:
        """Return the config itself or, for a multimodal model, that of its text model."""
        if config["model_type"] != self.multimodal_type:
            return config
        outer = {key: config[key] for key in _OF_THE_WHOLE_MODEL if key in config}
        names = {"model_type": self.model_type, "architectures": [self.class_name]}
        return outer | dict(config.get("text_config") or {}) | names

    def parse(self, config: Config) -> ParsedConfig:
        """Let Transformers read a config.json, as it knows the defaults and the older names."""
        invalid = require("huggingface_hub.errors").StrictDataclassError
        classes, name = require("transformers").CONFIG_MAPPING, self.parsed_as or self.model_type
        if name not in classes:
            raise SetupError(f"This release of Transformers lacks {name}. Upgrade it.")
        try:
            return classes[name].from_dict(copy.deepcopy(config) | {"model_type": name})
        except (TypeError, ValueError, KeyError, invalid) as error:
            raise CheckpointError(f"Transformers refuses this config.json: {error}") from None

    def check_config(self, config: ParsedConfig) -> None:
        """Refuse a model that is quantized, or that departs from `required_values`."""
        for field, required in {**_ALWAYS_REQUIRED, **self.required_values}.items():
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
        config.setdefault("pad_token_id", None)  # the family's own may lie past this vocabulary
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

    def prediction_links(self, model: Architecture) -> list[Link]:
        """The weights that a layer of multi-token prediction (MTP) has beside a decoder layer's."""
        raise NotImplementedError(f"The family {self.model_type} does not name its MTP layers.")

    def copies(self, model: Architecture) -> dict[str, str]:
        """The tensors that the files may hold a second time: each copy's name, and its source's."""
        return {}

    def links(self, model: Architecture) -> list[Link]:
        """All weights of a model, which is given as `architecture.computed_by` returns it."""
        links, layers = list(self.outer_links(model)), model["num_layers"]
        for layer in range(layers):
            place = place_of_layer(model, layer)
            links += self._placed(self.layer_links(model, layer), place, layer)
        # Hugging Face numbers these after the others. Each has a layer of the last one's kind.
        for depth in range(model["mtp_num_layers"] or 0):
            own = LayerPlace(f"mtp.layers.{depth}.", (), ())
            inner = LayerPlace(f"{own.prefix}transformer_layer.", (), ())
            links += self._placed(self.prediction_links(model), own, layers + depth)
            links += self._placed(self.layer_links(model, layers - 1), inner, layers + depth)
        return links

    def _placed(self, links: list[Link], place: LayerPlace, their_layer: int) -> list[Link]:
        their_prefix = self.layer_prefix.format(their_layer)
        return [
            replace(
                link,
                ours=place.prefix + link.ours,
                theirs=tuple(their_prefix + name for name in link.theirs),
                index=(*place.index, *link.index),
                counts=(*place.counts, *link.counts),
            )
            for link in links
        ]
