"""YaRN's rotary embedding, on the cpu backend too."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def yarn_init(backend: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Build the embedding, on the host if the backend is cpu. Megatron would name device 0."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if backend == "cpu":
        call.arguments["use_cpu_initialization"] = True
    original(*call.args, **call.kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding."
        "YarnRotaryEmbedding.__init__",
        functools.partial(yarn_init, patcher.backend.name),
        why="On the cpu backend, device 0 is the host",
        releases=Releases(since="0.15"),
    )
