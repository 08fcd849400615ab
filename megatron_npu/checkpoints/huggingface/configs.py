"""Translate between a config.json and Megatron's arguments."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from megatron_npu.checkpoints.huggingface.families import FAMILIES, Family
from megatron_npu.errors import CheckpointError, UnsupportedError
from megatron_npu.extras import require
from megatron_npu.settings.architecture import Architecture, computed_by

Config = dict[str, Any]
_EVERY_FAMILY = {
    "valid_vocab_size": "vocab_size",
    "untie_embeddings_and_output_weights": "not tie_word_embeddings",
}
# Megatron's scaling of RoPE has Llama 3.1's constants built in.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_ANY_LENGTH = 2**20  # ALiBi has no limit, and Megatron demands one


def family_of(config: Config) -> Family:
    if (kind := config.get("model_type")) not in tuple(FAMILIES):
        raise UnsupportedError(
            f"The architecture {kind!r} is not supported. There are: {', '.join(FAMILIES)}."
        )
    return FAMILIES[kind]


def arguments_of(config: Config) -> Architecture:
    family, kind = family_of(config), config["model_type"]
    try:  # Transformers knows the defaults, and the names that older versions wrote
        full = require("transformers").CONFIG_MAPPING[kind].from_dict(dict(config))
    except (
        TypeError,
        ValueError,
        KeyError,
        require("huggingface_hub.errors").StrictDataclassError,
    ) as error:
        raise CheckpointError(f"Transformers refuses this config.json: {error}") from None
    for name, value in {"quantization_config": None, **family.only}.items():
        if (getattr(full, name, value) or None) != (value or None):
            _refuse(name, getattr(full, name))
    arguments = dict(family.fixed)
    for ours, theirs in {**_EVERY_FAMILY, **family.fields}.items():
        value = getattr(full, theirs.removeprefix("not "), None)
        if value is not None:
            arguments[ours] = not value if theirs.startswith("not ") else value
    if family.activation:
        if (activation := getattr(full, family.activation)) not in family.activations:
            _refuse(family.activation, activation)
        arguments |= family.activations[activation]
    if arguments["position_embedding_type"] == "rope":
        arguments |= _rope_arguments(full)
    if "sliding_window" in arguments:  # theirs counts the query's own position
        arguments["sliding_window"] -= 1
    arguments.setdefault("ffn_hidden_size", 4 * arguments["hidden_size"])
    arguments.setdefault("max_position_embeddings", _ANY_LENGTH)
    return arguments


def _refuse(name: str, value: Any) -> NoReturn:
    raise UnsupportedError(f"config.json sets {name} to {value!r}, which we do not implement.")


def _rope_arguments(full: Any) -> Architecture:
    rope = dict(getattr(full, "rope_parameters", None) or getattr(full, "rope_scaling", None) or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if (share := rope.get("partial_rotary_factor", getattr(full, "partial_rotary_factor", 1))) != 1:
        _refuse("partial_rotary_factor", share)
    arguments = {"rotary_base": rope.get("rope_theta") or full.rope_theta}
    if kind == "llama3" and all(rope.get(name) == value for name, value in _LLAMA3.items()):
        return arguments | {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    if kind == "linear":
        return arguments | {"rotary_seq_len_interpolation_factor": rope["factor"]}
    return arguments if kind == "default" else _refuse("rope_scaling", rope)


def config_of(arguments: Architecture, source: Config | None) -> Config:
    """The config, of whichever family, that computes what the arguments do."""
    model, nearest = computed_by(arguments), None
    for config in _candidates(arguments, model, source):
        try:
            theirs = computed_by(arguments_of(config))
        except (CheckpointError, UnsupportedError):
            continue
        if model["position_embedding_type"] == "alibi":
            theirs["max_position_embeddings"] = model["max_position_embeddings"]
        if not (differing := [name for name in model if model[name] != theirs.get(name)]):
            return config
        if nearest is None or len(differing) < len(nearest[1]):
            nearest = config["model_type"], differing
    kind, differing = nearest or ("none", [])
    raise UnsupportedError(
        f"No Hugging Face model that we write computes this one. The nearest, {kind}, lacks "
        f"{', '.join(f'{name}={model[name]}' for name in differing)}."
    )


def _candidates(
    arguments: Architecture, model: Architecture, source: Config | None
) -> Iterator[Config]:
    if source is not None:
        yield source
    values = arguments | model
    if model["sliding_window"] is not None:
        values["sliding_window"] += 1
    for kind, family in FAMILIES.items():
        config = dict(source) if source and source["model_type"] == kind else {}
        config |= {"model_type": kind, "architectures": [family.class_name]}
        for ours, theirs in {**family.fields, **_EVERY_FAMILY}.items():
            if ours in values:
                name = theirs.removeprefix("not ")
                config[name] = values[ours] if name == theirs else not values[ours]
        if model["position_embedding_type"] == "rope":
            config.pop("rope_parameters", None)
            config |= {"rope_theta": model["rotary_base"], "rope_scaling": _rope_scaling(model)}
        for activation in family.activations or [None]:
            yield config | ({family.activation: activation} if activation else {})


def _rope_scaling(model: Mapping[str, Any]) -> Config | None:
    if model["use_rope_scaling"]:
        return {"rope_type": "llama3", "factor": model["rope_scaling_factor"], **_LLAMA3}
    factor = model["rotary_seq_len_interpolation_factor"]
    return {"rope_type": "linear", "factor": float(factor)} if factor else None
