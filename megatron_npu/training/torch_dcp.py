"""Ask a torch_dcp checkpoint for what it holds and the run wants. Stock asks for a fixed list."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.core.rerun_state_machine import get_rerun_state_machine

from megatron_npu.checkpoints.formats.torch_dist import TRACKER, read_metadata, tracked
from megatron_npu.core.optimizer.clip_grads import STATISTICS
from megatron_npu.errors import CheckpointError
from megatron_npu.patching import Patcher
from megatron_npu.settings import options

# In the place of the optimizer and the scheduler of a run that only evaluates.
_ABSENT = SimpleNamespace(
    state_dict=lambda **how: {},
    load_state_dict=lambda state: None,
    reload_model_params=lambda: None,
    is_stub_optimizer=True,
    param_groups=[],
)


def load_checkpoint(
    original: Callable[..., Any],
    ddp_model: Any,
    optimizer: Any,
    opt_param_scheduler: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if options.parsed_arguments().ckpt_format == "torch_dcp":
        optimizer, opt_param_scheduler = optimizer or _ABSENT, opt_param_scheduler or _ABSENT
    return original(ddp_model, optimizer, opt_param_scheduler, *args, **kwargs)


def load_base_checkpoint(
    original: Callable[..., Any], load_dir: Any, args: Any = None, *rest: Any, **kwargs: Any
) -> Any:
    wanted = kwargs.get("sharded_state_dict")
    if wanted and args.ckpt_format == "torch_dcp" and Path(load_dir or "", TRACKER).exists():
        folder = tracked(Path(load_dir), args.ckpt_step)
        _fit(wanted, set(read_metadata(folder).state_dict_metadata), args, folder)
    return original(load_dir, args, *rest, **kwargs)


def _fit(wanted: dict[str, Any], saved: set[str], args: Any, folder: Path) -> None:
    parts = {key.partition(".")[0] for key in saved}
    resumes = not (args.finetune or args.load is None or not Path(args.load, TRACKER).exists())
    for name, flag in (
        ("optimizer", "no_load_optim"),
        ("opt_param_scheduler", "no_load_optim"),
        ("rng_state", "no_load_rng"),
    ):
        if not resumes or getattr(args, flag):
            wanted.pop(name, None)
        elif wanted.get(name) and name not in parts:
            raise CheckpointError(f"{folder} has no {name}. Pass --{flag.replace('_', '-')}.")
    has_rerun_state = resumes and "rerun_state_machine" in parts
    if has_rerun_state and (state := get_rerun_state_machine().state_dict(None, "torch_dcp")):
        wanted["rerun_state_machine"] = state
    if not any(key.endswith(STATISTICS) for key in saved):  # clipping has just become adaptive
        for group in wanted.get("optimizer", {}).get("param_groups", ()):
            group.pop(STATISTICS, None)


def patch_torch_dcp(patcher: Patcher) -> None:
    why = "A torch_dcp checkpoint loads with or without the optimizer and the random states"
    module = "megatron.training.checkpointing"
    patcher.wrap(f"{module}.load_checkpoint", load_checkpoint, why=why)
    patcher.wrap(f"{module}._load_base_checkpoint", load_base_checkpoint, why=why)
