"""Hugging Face's tokenizers and models. What they need is in the `hf` extra."""

import importlib
from typing import Any

from megatron_npu.errors import SetupError


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise SetupError(
            f"This needs {error.name}. Install the hf extra: pip install 'megatron-npu[hf]'."
        ) from None
