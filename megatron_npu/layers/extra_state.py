"""The `_extra_state` entry that Transformer Engine's modules have in a checkpoint."""

from typing import Any

from torch import nn


class ExtraState(nn.Module):
    """A mixin that saves an empty `_extra_state`, and loads with or without one.

    Transformer Engine keeps its fp8 scales there. Having the entry keeps our checkpoints and its
    interchangeable.
    """

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: object) -> None:
        pass

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        state_dict.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
