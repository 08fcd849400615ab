"""Choose the device and point `torch.cuda` at it. The redirect is process-wide and permanent."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from dataclasses import dataclass

from packaging.version import Version

from megatron_npu.errors import OptionError, SetupError

NAMES = ("npu", "cuda", "cpu")
OLDEST_TORCH = "2.6"
BACKEND_VARIABLE = "MEGATRON_NPU_BACKEND"
EMULATOR_VARIABLE = "MEGATRON_NPU_EMULATOR"


@dataclass(frozen=True)
class Backend:
    """The kind of device that this process runs on."""

    name: str  # also the type of its torch devices
    emulated: bool = False

    def __str__(self) -> str:
        return f"{self.name} (emulated on host memory)" if self.emulated else self.name


_active: Backend | None = None


def activate(name: str | None = None) -> Backend:
    """Set up the backend named here, else in the environment, else the best one installed."""
    global _active
    if name is None and _active is None:
        name = os.environ.get(BACKEND_VARIABLE) or None
    if name is not None and name not in NAMES:
        raise OptionError(
            f"Unknown backend {name!r}. Pass one of {', '.join(NAMES)} as backend= "
            f"or in {BACKEND_VARIABLE}."
        )
    if _active is None:
        _check_torch()
        name = name or _detect()
        if name != "npu":
            hide_torch_npu()
        importlib.import_module(f"{__name__}.{name}").install()
        _active = Backend(name, emulated=name == "npu" and EMULATOR_VARIABLE in os.environ)
    elif name not in (None, _active.name):
        raise OptionError(
            f"This process already runs on the {_active.name} backend, and the device redirect "
            f"cannot be undone. Start another process for {name}."
        )
    return _active


def hide_torch_npu() -> None:
    """Keep torch_npu from being imported in a process that does not use the NPU.

    torch and Transformers load it wherever it is installed, and fail where there is no CANN.
    """
    if "torch_npu" not in sys.modules and _has_torch_npu():
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        sys.modules["torch_npu"] = None  # type: ignore[assignment]


def _has_torch_npu() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def _detect() -> str:
    if _has_torch_npu():
        return "npu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _check_torch() -> None:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise SetupError(f"torch is not installed. Install {OLDEST_TORCH} or later.") from None
    if Version(Version(version).base_version) < Version(OLDEST_TORCH):
        raise SetupError(f"torch {version} is too old. Install {OLDEST_TORCH} or later.")
