"""Ask a torch_dcp checkpoint for what it holds and the run wants, and not for a fixed list."""

from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.core.rerun_state_machine import get_rerun_state_machine

from megatron_npu.checkpoints.formats.torch_dist import TRACKER, read_metadata, tracked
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


def ask_for_what_is_there(wanted: dict[str, Any], load_dir: str | None, args: Namespace) -> None:
    """Change `wanted`, the state that Megatron is about to load, to fit the checkpoint."""
    if Path(load_dir or "", TRACKER).exists():
        folder = tracked(Path(load_dir or ""), args.ckpt_step)
        _fit(wanted, set(read_metadata(folder).state_dict_metadata), args, folder)


def _fit(wanted: dict[str, Any], saved: set[str], args: Namespace, folder: Path) -> None:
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
            raise CheckpointError(f"{folder} has no {name}. Pass {flag_of(flag)}.")
    has_rerun_state = resumes and "rerun_state_machine" in parts
    if has_rerun_state and (state := get_rerun_state_machine().state_dict(None, "torch_dcp")):
        wanted["rerun_state_machine"] = state
    if not any(key.endswith(STATISTICS) for key in saved):  # clipping has just become adaptive
        for group in wanted.get("optimizer", {}).get("param_groups", ()):
            group.pop(STATISTICS, None)
