"""Compare the tensors on disk with those that the model's config calls for."""

from collections.abc import Mapping
from pathlib import Path

from megatron_npu.errors import CheckpointError
from megatron_npu.log import first_few

Shapes = Mapping[str, tuple[int, ...]]


def check_inventory(where: str | Path, found: Shapes, expected: Shapes) -> None:
    """Refuse tensors that are missing, unexpected or of the wrong shape, all in one message."""
    missing = [name for name in expected if name not in found]
    unexpected = [name for name in found if name not in expected]
    misshapen = [
        f"{name} ({list(found[name])}, not {list(shape)})"
        for name, shape in expected.items()
        if name in found and found[name] != shape
    ]
    problems = []
    if missing:
        problems.append(f"lacks {first_few(missing)}")
    if unexpected:
        problems.append(f"has no place for {first_few(unexpected)}")
    if misshapen:
        problems.append(f"has the wrong shape for {first_few(misshapen)}")
    if problems:
        raise CheckpointError(
            f"The weights in {where} do not fit their config. The model {'; '.join(problems)}."
        )
