"""Read options from the `patch` object of a JSON or YAML file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from megatron_npu.errors import OptionError

MAX_BYTES = 1 << 20


def read_options(source: str | os.PathLike[str] | Mapping[str, Any] | None) -> Mapping[str, Any]:
    if source is None:
        return {}
    if isinstance(source, Mapping):
        document, origin = source, "The config"
    else:
        document, origin = _parse(Path(source)), str(source)
    patch = document.get("patch") if isinstance(document, Mapping) else None
    if not isinstance(patch, Mapping):
        raise OptionError(
            f'{origin} has no "patch" object. Write, say, {{"patch": {{"optimization_level": 1}}}}.'
        )
    return patch


def _parse(path: Path) -> Any:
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
