"""The hosts look among MindSpeed's patches for some that they would undo or replace."""

from typing import ClassVar


class MindSpeedPatchesManager:
    """It has none."""

    patches_info: ClassVar[dict[str, object]] = {}
