"""Translate between a config.json and Megatron's arguments, by way of the model's family."""

from collections.abc import Iterator

from megatron_npu.checkpoints.huggingface.families import all_families, family_of
from megatron_npu.checkpoints.huggingface.family import Config
from megatron_npu.checkpoints.huggingface.unknown_keys import Watched, refuse_unread
from megatron_npu.errors import CheckpointError, SetupError, UnsupportedError
from megatron_npu.settings.architecture import Architecture, computed_by, moe_layers


def arguments_of(config: Config, is_ours: bool = False) -> Architecture:
    """Return Megatron's arguments for the model of a config.json, or refuse the model.

    The unknown keys of a config that `is_ours` were accepted when its model was converted.
    """
    family = family_of(config)
    parsed = Watched(family.parse(config))
    family.check_config(parsed)
    arguments = family.read_config(parsed)
    if not is_ours:
        repeated = ["use_qk_norm"] if arguments.get("qk_layernorm") else []
        refuse_unread(config, parsed, [*family.known_fields, *repeated])
    return arguments


def config_of(arguments: Architecture, origin: Config | None) -> Config:
    """Return a config.json, of whichever family, whose model computes what Megatron's does.

    `origin` is the config that the model was once converted from, which is kept if it still fits.
    Each candidate is translated back and compared, so that no setting is dropped unnoticed.
    """
    model = computed_by(arguments)
    misses: list[tuple[str, list[str]]] = []
    for config in _candidates(arguments | model, origin):
        try:
            theirs = computed_by(arguments_of(config, is_ours=True))
        except (CheckpointError, SetupError, UnsupportedError):
            continue
        if config is origin and not model["mtp_num_layers"]:
            theirs["mtp_num_layers"] = None  # Transformers saves none of those that a config names
        differing = _differences(model, theirs)
        if not differing:
            return config
        misses.append((config["model_type"], differing))
    nearest, differing = min(misses, key=lambda miss: len(miss[1]), default=("none", []))
    raise UnsupportedError(
        f"No Hugging Face model that we write computes this one. The nearest, {nearest}, lacks "
        f"{', '.join(f'{name}={model[name]}' for name in differing)}."
    )


def _candidates(arguments: Architecture, origin: Config | None) -> Iterator[Config]:
    """The origin's config as it was, and then one for each family and each of its activations."""
    if origin is not None:
        yield origin
    for family in all_families().values():
        config = dict(origin) if origin and origin["model_type"] == family.model_type else {}
        family.write_config(arguments, config)
        if family.activation_field is None:
            yield config
            continue
        for activation in family.activations:
            yield config | {family.activation_field: activation}


def _differences(ours: Architecture, theirs: Architecture) -> list[str]:
    """The names of the arguments by which `theirs` computes something else than `ours`."""
    ours, theirs = _with_moe_layers_listed(ours), _with_moe_layers_listed(theirs)
    if ours["position_embedding_type"] == "alibi":  # which works at any length
        del ours["max_position_embeddings"]
    return [name for name in ours if ours[name] != theirs.get(name)]


def _with_moe_layers_listed(model: Architecture) -> Architecture:
    """Copy a model, and say of each layer whether it has experts, in the place of a period."""
    model = dict(model)
    if model["num_experts"]:
        model["moe_layer_freq"] = moe_layers(model)
    return model
