"""RoPE's settings, as a config.json has them and as Megatron's arguments do."""

import math
from typing import Any

from megatron_npu.checkpoints.huggingface.family import Config, ParsedConfig, refuse
from megatron_npu.settings.architecture import Architecture

Rope = dict[str, Any]

_CONTEXT = "original_max_position_embeddings"
# Megatron's scaling of RoPE has Llama 3.1's constants built in.
_LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _CONTEXT: 8192}
_ALWAYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_YARN = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate")
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", *_LLAMA3_CONSTANTS),
    "yarn": ("factor", _CONTEXT, *_YARN),
}


def settings_of(config: ParsedConfig) -> Rope:
    """Return all of RoPE's settings, as Transformers 5 has them in `rope_parameters`.

    Transformers 4 has only the scaling in `rope_scaling`, and the rest in fields of their own.
    """
    newer, older = (getattr(config, name, None) for name in ("rope_parameters", "rope_scaling"))
    own_fields = {
        "rope_theta": getattr(config, "rope_theta", None),
        "partial_rotary_factor": getattr(config, "partial_rotary_factor", None) or 1,
    }
    return own_fields | dict(newer or older or {})


def kind_of(rope: Rope) -> str:
    """Return the kind of scaling. Refuse one that we lack, or that has an unknown key."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    is_llama3 = all(rope.get(key) == value for key, value in _LLAMA3_CONSTANTS.items())
    if kind not in _KEYS or (kind == "llama3" and not is_llama3):
        refuse("rope_scaling", rope)
    for key in sorted(rope.keys() - {*_ALWAYS, *_KEYS[kind]}):
        if rope[key] is not None:
            refuse(f"rope_scaling.{key}", rope[key])
    return kind


def read(rope: Rope, context: int) -> Architecture:
    """Return the arguments for RoPE outside MLA. `context` is the config's longest sequence."""
    arguments, kind = {"rotary_base": rope["rope_theta"]}, kind_of(rope)
    if kind == "llama3":
        arguments |= {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    elif kind == "linear":
        arguments["rotary_seq_len_interpolation_factor"] = rope["factor"]
    elif kind == "yarn":
        shape, magnitude = _read_yarn(rope, context)
        shape["correction_range_round_to_int"] = rope.get("truncate", True)
        arguments |= {f"yarn_{name}": value for name, value in shape.items()} | magnitude
        arguments["position_embedding_type"] = "yarn"
    return arguments


def read_for_mla(rope: Rope, context: int) -> Architecture:
    """The same for MLA, which has plain RoPE or YaRN, under names of its own."""
    arguments, kind = {"rotary_base": rope["rope_theta"]}, kind_of(rope)
    if kind == "default":
        return arguments | {"rope_type": "rope", "rotary_scaling_factor": 1.0}
    if kind != "yarn" or not rope.get("truncate", True):
        refuse("rope_scaling", rope)
    shape, magnitude = _read_yarn(rope, context)
    return arguments | {"rope_type": "yarn"} | shape | magnitude


def _read_yarn(rope: Rope, context: int) -> tuple[Architecture, Architecture]:
    """Return what shapes the frequencies, and what scales their sines and cosines."""
    original = rope.get(_CONTEXT) or context
    factor = float(rope.get("factor") or context / original)
    shape = {
        _CONTEXT: original,
        "beta_fast": float(rope.get("beta_fast") or 32),
        "beta_slow": float(rope.get("beta_slow") or 1),
    }
    # Megatron always scales by (1 + slope * mscale) / (1 + slope * mscale_all_dim). Transformers
    # does so only if it has both, and otherwise by `attention_factor` or by 1 + slope.
    mscale, all_dim = rope.get("mscale"), float(rope.get("mscale_all_dim") or 0)
    slope, wanted = 0.1 * math.log(max(factor, 1)), rope.get("attention_factor")
    if wanted is not None and not slope:
        refuse("rope_scaling.attention_factor", wanted)
    if wanted is not None:
        mscale = (wanted * (1 + slope * all_dim) - 1) / slope
    elif not (mscale and all_dim):
        mscale = 1 + all_dim + slope * all_dim
    return shape, {"rotary_scaling_factor": factor, "mscale": mscale, "mscale_all_dim": all_dim}


def write(model: Architecture, config: Config) -> None:
    """Set RoPE's fields as Transformers 4 has them, since Transformers 5 reads those too."""
    scaling = None
    if model["position_embedding_type"] == "yarn":
        scaling = _write_yarn(model, "yarn_")
        if not model["yarn_correction_range_round_to_int"]:
            scaling["truncate"] = False
    elif model["multi_latent_attention"]:
        scaling = _write_yarn(model, "") if model["rope_type"] == "yarn" else None
    elif model["use_rope_scaling"]:
        factor = model["rope_scaling_factor"]
        scaling = {"rope_type": "llama3", "factor": factor, **_LLAMA3_CONSTANTS}
    elif factor := model["rotary_seq_len_interpolation_factor"]:
        scaling = {"rope_type": "linear", "factor": float(factor)}
    config.pop("rope_parameters", None)
    config["rope_theta"] = model["rotary_base"]
    config["rope_scaling"] = scaling


def _write_yarn(model: Architecture, prefix: str) -> Rope:
    factor, mscale = float(model["rotary_scaling_factor"]), model["mscale"]
    scaling = {"rope_type": "yarn", "factor": factor, _CONTEXT: model[prefix + _CONTEXT]}
    scaling |= {name: float(model[prefix + name]) for name in ("beta_fast", "beta_slow")}
    if model["mscale_all_dim"]:
        scaling |= {"mscale": float(mscale), "mscale_all_dim": float(model["mscale_all_dim"])}
    elif mscale != 1:
        scaling["attention_factor"] = 1 + 0.1 * math.log(max(factor, 1)) * mscale
    return scaling
