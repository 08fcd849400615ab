"""Read and check FSDP2's settings, the YAML file at `--fsdp2-config-path`."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from megatron_npu.errors import OptionError
from megatron_npu.settings.options.files import read_document
from megatron_npu.settings.options.parsers import positive_whole_number, whole_number
from megatron_npu.settings.options.sections import checked_section, one_of, switch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def _names(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a list of classes or of modules' paths")
    return tuple(names)


def _dtype(value: Any) -> torch.dtype:
    return DTYPES[one_of(*DTYPES)(value)]


_KEYS = {
    "sharding_size": lambda value: None if value == "auto" else positive_whole_number(value),
    "reshard_after_forward": lambda v: v if isinstance(v, bool) else positive_whole_number(v),
    "use_reentrant": one_of(False),
    **dict.fromkeys(("sub_modules_to_wrap", "ignored_modules", "recompute_modules"), _names),
    **dict.fromkeys(("param_dtype", "reduce_dtype", "output_dtype"), _dtype),
    **dict.fromkeys(("cast_forward_inputs", "offload_to_cpu", "pin_memory"), switch),
    **dict.fromkeys(("num_to_forward_prefetch", "num_to_backward_prefetch"), whole_number),
}


@dataclass(frozen=True)
class Settings:
    """The file's keys with their defaults, and the file's `path` for messages."""

    path: str | None = None
    sharding_size: int | None = None
    sub_modules_to_wrap: tuple[str, ...] = ()
    ignored_modules: tuple[str, ...] = ()
    recompute_modules: tuple[str, ...] = ()
    use_reentrant: bool = False
    reshard_after_forward: bool | int | None = None
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True
    offload_to_cpu: bool = False
    pin_memory: bool = True
    num_to_forward_prefetch: int = 0
    num_to_backward_prefetch: int = 0

    @classmethod
    def read(cls, path: str | None, ranks: int) -> "Settings":
        """Read the file for a run on this many ranks. Without a path, return the defaults."""
        if path is None:
            return cls()
        document = read_document(Path(path))
        settings = cls(path, **checked_section({} if document is None else document, _KEYS, path))
        for key in ("sharding_size", "reshard_after_forward"):
            size = getattr(settings, key) or ranks
            if ranks % size:
                raise OptionError(
                    f"{path}: {key} is {size}, which does not divide the {ranks} ranks that it "
                    "applies to. Choose a divisor."
                )
            ranks = size
        return settings

    def modules(self, key: str, model: nn.Module) -> list[nn.Module]:
        """Return the modules that a key names, by class or by path, in the model's order."""
        found: set[nn.Module] = set()
        for name in getattr(self, key):
            pattern = r"\d+".join(map(re.escape, name.split("{*}")))
            named = {m for path, m in model.named_modules() if re.fullmatch(pattern, path)}
            kind = _imported_class(name)
            if not (named or kind):
                raise OptionError(
                    f"{self.path}: {key} names {name!r}, which is neither a module class that the "
                    "program has imported nor the path of one of the model's modules, such as "
                    "decoder.layers.{*}."
                )
            found |= named | {m for m in model.modules() if kind and isinstance(m, kind)}
        return [module for module in model.modules() if module in found]


def _imported_class(name: str) -> type | None:
    """Find a module class by its dotted name. It imports nothing, as that would run code."""
    home, _, attribute = name.rpartition(".")
    found = getattr(sys.modules.get(home), "__dict__", {}).get(attribute)
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None
