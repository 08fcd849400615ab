"""Ask a torch_dcp checkpoint for what it holds and the run wants, and not for a fixed list."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.core import parallel_state
from megatron.core.rerun_state_machine import get_rerun_state_machine

from megatron_npu.checkpoints.formats import torch_dcp
from megatron_npu.checkpoints.formats.torch_dist import is_tracked, read_metadata
from megatron_npu.errors import CheckpointError
from megatron_npu.features.clipping import STATISTICS
from megatron_npu.settings.options.option import flag_of

# In the place of the optimizer and the scheduler of a run that only evaluates.
ABSENT = SimpleNamespace(
    state_dict=lambda **how: {},
    load_state_dict=lambda state: None,
    reload_model_params=lambda: None,
    is_stub_optimizer=True,
    param_groups=[],
)


def keep_tensor_ranks_apart(state: dict[str, Any]) -> None:
    """Give each tensor-parallel rank's state its own keys, or only one rank's would be saved."""
    if (group := parallel_state.get_tensor_model_parallel_group()).size() > 1:
        torch_dcp.nest(state, group.rank())


@contextmanager
def as_it_is_saved(wanted: dict[str, Any], folder: Path, args: Namespace) -> Iterator[None]:
    """Go around Megatron's loading of `wanted`, which gets the checkpoint's form for that time."""
    saved = set(read_metadata(folder).state_dict_metadata)
    group = parallel_state.get_tensor_model_parallel_group()
    if (ranks := torch_dcp.tensor_ranks(saved)) != group.size():
        raise CheckpointError(
            f"FSDP saved {folder} with --tensor-model-parallel-size {ranks}, and resumes only with "
            "that. For another size, get its weights with `megatron-npu convert`."
        )
    _fit(wanted, saved, args, folder)
    keep_tensor_ranks_apart(wanted)
    # The batches kept for a rerun are each rank's own, and the checkpoint has one rank's.
    rerun = wanted.get("rerun_state_machine", {}).get("sharded", {})
    rerun.pop("data_iterator_checkpoints", None)
    yield
    if rerun:
        wanted["rerun_state_machine"]["sharded"]["data_iterator_checkpoints"] = None
    if group.size() > 1:
        torch_dcp.unnest(wanted, group.rank())


def _fit(wanted: dict[str, Any], saved: set[str], args: Namespace, folder: Path) -> None:
    parts = {key.partition(".")[0] for key in saved}
    resumes = is_tracked(args.load) and not args.finetune
    for name, flag in (
        ("optimizer", "no_load_optim"),
        ("opt_param_scheduler", "no_load_optim"),
        ("rng_state", "no_load_rng"),
    ):
        if not resumes or getattr(args, flag):
            wanted.pop(name, None)
        elif wanted.get(name) and name not in parts:
            raise CheckpointError(f"{folder} has no {name}. Pass {flag_of(flag)}.")
    has_rerun_state = resumes and "rerun_state_machine" in parts
    if has_rerun_state and (state := get_rerun_state_machine().state_dict(None, "torch_dcp")):
        wanted["rerun_state_machine"] = state
    if not any(key.endswith(STATISTICS) for key in saved):  # clipping has just become adaptive
        for group in wanted.get("optimizer", {}).get("param_groups", ()):
            group.pop(STATISTICS, None)
