"""The start-up summary of the backend, the versions and the fused operators.

It is logged after the first forward pass, so that it says what really ran.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from megatron_npu.backends import Backend
from megatron_npu.log import is_first_rank, logger
from megatron_npu.ops import usage
from megatron_npu.ops.registry import OPERATORS
from megatron_npu.patching import Patcher
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


class Summary:
    """Logs the summary once in a process, on the first rank."""

    def __init__(self, backend: Backend, release: str) -> None:
        self._backend = backend
        self._release = release
        self._is_due = True

    def after(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a block's `forward`, whose first argument is the block, and log if it is due."""
        output = forward(*args, **kwargs)
        self.log_once(args[0].config)
        return output

    def log_once(self, config: TransformerConfig) -> None:
        if self._is_due:
            self._is_due = False
            if is_first_rank():
                # A warning, as that is the lowest level that shows when logging is not configured.
                logger.getChild("summary").warning("megatron_npu: %s", self.text(config))

    def text(self, config: TransformerConfig) -> str:
        """Say which operators ran, which fell back to PyTorch and why, and which are off."""
        packages = ("torch", "torch_npu") if self._backend.name == "npu" else ("torch",)
        versions = ", ".join(f"{name} {sys.modules[name].__version__}" for name in packages)
        sections = {
            "in use": [
                f"{name} ({', '.join(sorted(forms))})" if forms else name
                for name, forms in usage.forms.items()
            ],
            "fell back": [
                f"{name} ({'; '.join(sorted(w))})" for name, w in usage.fallbacks.items()
            ],
            "switched off": _switched_off(config),
        }
        device = torch.cuda.get_device_name()
        return (
            f"backend {self._backend} on {device}, Megatron {self._release}, {versions}"
            + "".join(
                f"\n  {title}: {', '.join(entries) or 'none'}"
                for title, entries in sections.items()
            )
        )


@functools.lru_cache(maxsize=1)
def summary_of(patcher: Patcher) -> Summary:
    """Return the one summary of an adaptation, which each kind of forward pass may log."""
    return Summary(patcher.backend, patcher.release)


def _switched_off(config: TransformerConfig) -> list[str]:
    if options.value(config, "optimization_level") == 0:
        return ["all (optimization_level)"]
    reasons = {name: options.switched_off_by(config, name) for name in OPERATORS}
    return [f"{name} ({reason})" for name, reason in reasons.items() if reason]
