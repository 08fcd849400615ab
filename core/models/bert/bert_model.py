"""BERT, which must not silently ignore a position bias that it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.features import alibi
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.models.bert.bert_model import BertModel


def model_init(original: Callable[..., None], self: BertModel, *args: Any, **kwargs: Any) -> None:
    """Build the model, and add or refuse its position bias."""
    original(self, *args, **kwargs)
    alibi.add_position_bias(self)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.bert.bert_model.BertModel.__init__",
        model_init,
        why="ALiBi for causal layers, and a refusal for others",
    )
