"""YaRN on the cpu backend, and on packed input."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from megatron_npu.errors import UnsupportedError
from megatron_npu.layers.packed_seq_params import is_packed
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def yarn_init(backend: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    if backend == "cpu":
        call.arguments["use_cpu_initialization"] = True
    original(*call.args, **call.kwargs)


def refuse_packed_chunks(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    is_split = self.position_embedding_type == "yarn" and self.config.context_parallel_size > 1
    if is_split and is_packed(kwargs.get("packed_seq_params")):
        raise UnsupportedError(
            "YaRN takes packed input under context parallelism from Megatron 0.16. Upgrade it, or "
            "pad the batch."
        )
    return original(self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.gpt.gpt_model.GPTModel._preprocess",
        refuse_packed_chunks,
        why="YaRN's angles are cut for context parallelism as if the input were not packed",
        releases=Releases(since="0.15", before="0.16"),
    )
    patcher.wrap(
        "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding."
        "YarnRotaryEmbedding.__init__",
        functools.partial(yarn_init, patcher.backend.name),
        why="On the cpu backend, device 0 is the host",
        releases=Releases(since="0.15"),
    )
