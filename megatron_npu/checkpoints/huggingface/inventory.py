"""Refuse, by name, tensors that are not those of the model's description."""

from collections.abc import Mapping

from megatron_npu.errors import CheckpointError

Shapes = Mapping[str, tuple[int, ...]]
_SHOWN = 5


def check_inventory(where: object, found: Shapes, expected: Shapes) -> None:
    both = [name for name in expected if name in found]
    problems = {
        "lacks": [name for name in expected if name not in found],
        "has no place for": [name for name in found if name not in expected],
        "has the wrong shape for": [
            f"{name} ({list(found[name])}, not {list(expected[name])})"
            for name in both
            if found[name] != expected[name]
        ],
    }
    told = [
        f"{what} {', '.join(names[:_SHOWN])}"
        + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
        for what, names in problems.items()
        if names
    ]
    if told:
        raise CheckpointError(
            f"The weights in {where} do not fit their config. The model {'; '.join(told)}."
        )
