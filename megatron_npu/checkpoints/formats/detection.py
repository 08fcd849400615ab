"""Tell which of Megatron's formats a checkpoint is in, from the names of its files."""

from pathlib import Path
from typing import Literal

Format = Literal["torch", "torch_dist", "torch_dcp"]
# What each rank of the model writes in the torch format, in a folder mp_rank_*.
RANK_FILE = "model_optim_rng.pt"


def format_of(folder: Path) -> Format | None:
    """Name the format of one iteration's folder as `--ckpt-format` does, or None if it has none.

    `torch_dist` and `torch_dcp` both hold PyTorch's `.metadata`. Only for `torch_dist` does
    Megatron add a `metadata.json`. No file is opened, so a damaged checkpoint has a format too.
    """
    if any(folder.glob(f"mp_rank_*/{RANK_FILE}")):
        return "torch"
    if (folder / "metadata.json").is_file():
        return "torch_dist"
    if (folder / ".metadata").is_file():
        return "torch_dcp"
    return None
