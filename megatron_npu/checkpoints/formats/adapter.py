"""The file that marks a folder of checkpoints as an adapter's, and names its base model."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.formats.stored import StoredWeights
from megatron_npu.checkpoints.formats.torch_file import Files
from megatron_npu.errors import CheckpointError
from megatron_npu.files import atomic_write

NAME, _VERSION = "adapter.json", 1


class Adapter(NamedTuple):
    """The content of adapter.json: the base model's checkpoint, and LoRA's options."""

    base: str  # one iteration's folder
    base_fingerprint: str
    lora_target_modules: list[str]
    lora_r: int
    lora_alpha: float
    base_digest: str = ""  # which the first adapters lack

    @property
    def settings(self) -> dict[str, Any]:
        """LoRA's options, under their names in the arguments and in the config."""
        return {
            "lora_target_modules": self.lora_target_modules,
            "lora_r": self.lora_r,
            "lora_alpha": self.lora_alpha,
        }

    def check_base(self, base: StoredWeights | Files, quickly: bool = False) -> None:
        """Refuse a base whose weights are not those that the adapter was trained on."""
        is_alike = base.fingerprint() == self.base_fingerprint
        if is_alike and self.base_digest and not quickly:
            is_alike = base.digest() == self.base_digest
        if not is_alike:
            raise self.other_base(base.folder)

    def other_base(self, folder: Path) -> CheckpointError:
        return CheckpointError(
            f"The adapter was trained on other weights than those in {folder}. Give it the "
            f"checkpoint that was in {self.base}, and not one into which it was merged."
        )

    def write(self, folder: Path) -> None:
        """Write adapter.json into the folder that holds the adapter's iterations."""
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / NAME) as file:
            file.write(json.dumps({"version": _VERSION, **self._asdict()}, indent=2).encode())


def root_of(checkpoint: Path) -> Path:
    """Return the folder that holds all iterations, given it or one iteration in it."""
    return checkpoint.absolute().parent if format_of(checkpoint) else checkpoint


def read_adapter(checkpoint: str | Path | None) -> Adapter | None:
    """Return a checkpoint's adapter.json, or None if the checkpoint is no adapter.

    A relative path to the base is taken to start at that file's folder.
    """
    if checkpoint is None or not (path := root_of(Path(checkpoint)) / NAME).is_file():
        return None
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        version = fields["version"]
        if version <= _VERSION:
            known = Adapter._field_defaults | fields
            adapter = Adapter(*(known[name] for name in Adapter._fields))
            return adapter._replace(base=str(path.parent / adapter.base))
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged: {error!r}. Restore or correct it.") from None
    raise CheckpointError(f"A newer megatron_npu wrote {path}. Upgrade.")
