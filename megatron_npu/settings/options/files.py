"""Read options from the `patch` object of a JSON or YAML file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from megatron_npu.errors import OptionError
from megatron_npu.log import notice
from megatron_npu.settings import options
from megatron_npu.settings.options.parsers import LAYOUT_KEYS
from megatron_npu.settings.options.sections import shown

MAX_BYTES = 1 << 20
_MODEL_SECTIONS = {"model_id", "predictor", "ae", "text_encoder", "image_encoder", "text_decoder"}
_HALVES = ("bf16", "bfloat16", "fp16", "float16")
# Keys of MindSpeed-MM's that we have only in their off position.
_ONLY_OFF = {
    "bridge_patch": "loads Hugging Face weights at start-up. Run `megatron-npu convert` instead",
    "muon_optimizer": "chooses Muon. Pass --optimizer muon in its place",
}


def read_options(source: str | os.PathLike[str] | Mapping[str, Any] | None) -> Mapping[str, Any]:
    """The checked options. Errors name the file."""
    if source is None:
        return {}
    if isinstance(source, Mapping):
        document, origin = source, "The config"
    else:
        document, origin = read_document(Path(source)), str(source)
    patch = None
    if isinstance(document, Mapping):  # MindSpeed-MM's model files may go without
        patch = document.get("patch", {} if _MODEL_SECTIONS & document.keys() else None)
    if not isinstance(patch, Mapping):
        raise OptionError(
            f'{origin} has no "patch" object. Write, say, {{"patch": {{"optimization_level": 1}}}}.'
        )
    try:
        stray = _stray_options(document, patch, origin)
        return options.checked(_in_the_light_of(document, stray | dict(patch)))
    except OptionError as error:
        raise OptionError(f"{origin}: {error}") from None


def _stray_options(
    document: Mapping[str, Any], patch: Mapping[str, Any], origin: str
) -> dict[str, Any]:
    """Return the options that stand beside the `patch` object, as a lost indentation puts them."""
    stray = {key: value for key, value in document.items() if key in options.OPTIONS}
    for key in stray:
        outcome = "The value inside wins" if key in patch else "It applies all the same"
        notice(f'{origin} has the option {key} outside its "patch" object. {outcome}.')
    others = document.keys() - stray.keys() - {"patch"}
    if others and not _MODEL_SECTIONS & others:
        notice(f"{origin} has keys that we do not read: {shown(sorted(map(str, others)))}.")
    return stray


def _in_the_light_of(model: Mapping[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    """Some keys depend on other sections of a MindSpeed-MM model file."""
    for key, meaning in _ONLY_OFF.items():
        if patch.pop(key, None):
            raise OptionError(f"{key} {meaning}, and set it to false.")
    sections = {name: part for name, part in model.items() if isinstance(part, Mapping)}
    if patch.get("ae_float32") and sections.get("ae", {}).get("dtype") in _HALVES:
        notice("ae_float32 has no effect, because the model file gives ae a 16-bit dtype.")
        patch["ae_float32"] = False
    if patch.get("infer_fa") and not sections.get("generation_config", {}).get("kv_cache", True):
        raise OptionError("infer_fa decodes from a cache. Set generation_config.kv_cache to true.")
    layouts = {
        name: sizes
        for name, section in sections.items()
        if name.endswith(("_encoder", "_decoder"))
        and (sizes := {key: section[key] for key in LAYOUT_KEYS if key in section})
    }
    return ({"module_layouts": layouts} if layouts else {}) | patch


def read_document(path: Path) -> Any:
    parse = json.loads if path.suffix.lower() == ".json" else yaml.safe_load
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        return parse(content)
    except RecursionError:
        raise OptionError(f"Cannot read the config {path}: it is nested too deeply.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise OptionError(f"Cannot read the config {path}: {error}") from None
