"""The folder that a conversion writes, in which `--overwrite` replaces only a model's files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_npu.checkpoints.formats.torch_dist import TRACKER, iterations_in
from megatron_npu.errors import OptionError
from megatron_npu.files import atomic_folder, files_in, is_empty
from megatron_npu.log import first_few, notice

_MARKS_OF_A_MODEL = ("config.json", "adapter_config.json", TRACKER)
_TOKENIZER = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(merges|vocab)\.txt|(tokenizer|spiece)\.model"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
# The files that some conversion writes.
_OURS = re.compile(
    r"(config|generation_config|adapter_config)\.json|adapter_model\.safetensors"
    r"|model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
    rf"|(tokenizer/)?({_TOKENIZER})|{re.escape(TRACKER)}"
    r"|release/(\.metadata|metadata\.json|common\.pt|__0_0\.distcp)"
)


def check(path: Path, inputs: list[Path], overwrite: bool) -> None:
    """Refuse to write into anything but an empty folder or, with `overwrite`, a converted model."""
    if not path.exists() or (path.is_dir() and is_empty(path)):
        return
    if not overwrite:
        raise OptionError(f"{path} exists. Choose another destination, or pass --overwrite.")
    if any(source.resolve().is_relative_to(path.resolve()) for source in inputs):
        raise OptionError(f"{path} holds the source. Choose another destination.")
    if not _holds_a_model(path):
        raise OptionError(f"{path} holds no model, so --overwrite leaves it. Remove it yourself.")
    in_release = [Path("release", name) for name in files_in(path / "release")]
    if iterations_in(path) or not all(map(_is_ours, in_release)):
        raise OptionError(
            f"{path} holds checkpoints that no conversion wrote, and --overwrite never replaces "
            "those. Choose another destination."
        )


def _holds_a_model(path: Path) -> bool:
    """Any project may have a config.json, so there must be weights too."""
    has_weights = any(path.glob("*.safetensors")) or (path / "release").is_dir()
    return has_weights and any((path / name).is_file() for name in _MARKS_OF_A_MODEL)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files replace those of the model in `path` once complete."""
    before = files_in(path)
    with atomic_folder(path, _is_ours, _MARKS_OF_A_MODEL) as folder:
        yield folder
    if kept := [name for name in before if not _is_ours(name)]:
        notice(f"{path} keeps these files of yours: {first_few(kept)}.")
    if deleted := [name for name in before if not (path / name).exists()]:
        notice(f"These files of the earlier model in {path} are deleted: {first_few(deleted)}.")


def _is_ours(name: Path) -> bool:
    return bool(_OURS.fullmatch(name.as_posix()))
