"""torchrun keeps one store through its restarts, with the last attempt's addresses in it."""

import functools
import os
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist

from megatron_npu.patching import shadowing
from megatron_npu.settings import options


def _name_of_this_attempt(store: Any, rank: int, ranks: int, deadline: float) -> str:
    """Nodes count their restarts apart, so rank 0 names the attempt to those who hold a ticket."""
    name, ticket = uuid.uuid4().hex, store.add("tickets", 1)
    while time.monotonic() < deadline:
        if rank == 0:
            store.set("name", f"{store.add('tickets', 0)} {name}")
            if store.add(name, 0) == ranks - 1:
                return name
        else:
            served, name = store.get("name").decode().split()
            if int(served) >= ticket:  # then it was written since we came
                store.add(name, 1)
                return name
        time.sleep(0.05)
    raise TimeoutError("Not all ranks started. See the logs of the other nodes.")


def _init_process_group(original: Callable[..., None], **kwargs: Any) -> None:
    if kwargs.get("store") is None:
        timeout = kwargs["timeout"]
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore("megatron_npu", store)
        name = _name_of_this_attempt(store, rank, ranks, time.monotonic() + timeout.total_seconds())
        kwargs["store"] = dist.PrefixStore(name, store)
    original(**kwargs)


def meeting_afresh() -> AbstractContextManager[None]:
    """Within this, the default process group gets a part of the store that no attempt has used."""
    is_on = options.value(options.parsed_arguments(), "enable_high_availability")
    if not (is_on and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"):
        return nullcontext()
    fresh = functools.partial(_init_process_group, dist.init_process_group)
    return shadowing(dist, init_process_group=fresh)
