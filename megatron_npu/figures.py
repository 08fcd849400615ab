"""Check and write the file that a command's --plot names."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_npu.errors import OptionError, SetupError
from megatron_npu.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".pdf", ".svg")


def check_plot_path(path: Path) -> None:
    """Refuse a figure that could not be drawn, before the command does its work."""
    if path.suffix.lower() not in _FORMATS:
        raise OptionError(f"Give --plot a name that ends in {', '.join(_FORMATS)}, not {path}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise SetupError("--plot needs matplotlib. Install it with `pip install matplotlib`.")


def save_figure(figure: "Figure", path: Path) -> None:
    """Write a figure in the format that its suffix names, whole or not at all."""
    try:
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower())
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.") from None
