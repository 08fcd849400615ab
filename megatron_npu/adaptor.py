"""`exec_adaptation()`, the one `Adaptation` that a process has, and the list of all patches."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_npu import backends, releases
from megatron_npu.errors import PatchError
from megatron_npu.patching import Patch, Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options
from megatron_npu.settings.options.files import read_options
from megatron_npu.stubs.imports import import_megatron

_lock = threading.RLock()
_active: "Adaptation | None" = None


@dataclass(frozen=True, eq=False)
class Adaptation:
    """What `exec_adaptation()` did, and the way to add patches of your own.

    Those are checked, recorded and undone as ours are. A target is a dotted path that starts with
    `megatron.`. With `since` or `before`, such as "0.16", a patch is for those releases only.
    """

    backend: str
    emulated: bool
    megatron_version: str
    megatron_path: Path
    _patcher: Patcher = field(repr=False)

    @property
    def patches(self) -> tuple[Patch, ...]:
        """The record of every patch, in the order in which they were made."""
        return tuple(self._patcher.patches)

    def replace(
        self,
        target: str,
        value: Any,
        *,
        why: str,
        since: str | None = None,
        before: str | None = None,
    ) -> None:
        """Put `value` in the place of one of Megatron's attributes, and of its aliases."""
        with self._patching(target, Releases(since, before)) as span:
            self._patcher.replace(target, value, why=why, releases=span)

    def wrap(
        self,
        target: str,
        wrapper: Callable[..., Any],
        *,
        why: str,
        since: str | None = None,
        before: str | None = None,
    ) -> None:
        """Send the calls of a function or method to `wrapper(original, *args, **kwargs)`."""
        with self._patching(target, Releases(since, before)) as span:
            self._patcher.wrap(target, wrapper, why=why, releases=span)

    def add(
        self,
        target: str,
        values: Mapping[str, Any],
        *,
        why: str,
        since: str | None = None,
        before: str | None = None,
    ) -> None:
        """Give one of Megatron's modules or classes names that it does not have."""
        with self._patching(target, Releases(since, before)) as span:
            self._patcher.add(target, values, why=why, releases=span)

    @contextmanager
    def _patching(self, target: str, span: Releases) -> Iterator[Releases]:
        with _lock:
            if _active is not self:
                raise PatchError("This adaptation was undone. Call exec_adaptation() again.")
            with self._patcher.for_the_user(target, span):
                yield span

    def report(self) -> str:
        """The backend, the Megatron in use, and every patch with its status and reason."""
        lines = [
            f"backend: {self._patcher.backend}",
            f"Megatron: {self.megatron_version} in {self.megatron_path}",
        ]
        lines += [
            f"{patch.status:8}{patch.target}\n{'':8}  {patch.reason} ({patch.source})"
            for patch in self.patches
        ]
        return "\n".join(lines)

    def undo(self) -> None:
        """Give Megatron its own attributes back. The device redirect stays."""
        global _active
        with _lock:
            if _active is self:
                self._patcher.undo()
                options.reset_defaults()
                _active = None


def exec_adaptation(
    *,
    backend: str | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    **option_values: Any,
) -> Adaptation:
    """Make Megatron run on this machine's device, on fused operators.

    Safe to repeat: a later call only changes the defaults that it names.

    Args:
        backend: "npu", "cuda" or "cpu". By default MEGATRON_NPU_BACKEND, else the first of
            those that is installed.
        config: a JSON or YAML file, or a mapping, whose `patch` object holds options.
        **option_values: defaults for the options, such as `optimization_level=0`. They win over
            `config`; a command-line flag or a field of a TransformerConfig wins over them.
    """
    global _active
    values = {**read_options(config), **options.checked(option_values)}
    for name in options.OPTIONS:
        options.default(name)  # refuses a bad environment variable
    with _lock:
        if _active is None:
            with _collecting_no_garbage():
                _active = _adapt(backend, script=sys._getframe(1).f_globals)
        else:
            backends.activate(backend)  # refuses a change of backend
        options.set_defaults(values)
        return _active


@contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    """Importing torch and Megatron makes little garbage, and the search for it is slow."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _adapt(backend_name: str | None, script: dict[str, Any]) -> Adaptation:
    version, path = releases.find_megatron()
    releases.check_megatron(version, path)
    backend = backends.activate(backend_name)
    patcher = Patcher(version, backend, script)
    try:
        patch_megatron(patcher)
    except BaseException:
        patcher.undo()
        raise
    return Adaptation(backend.name, backend.emulated, version, path, patcher)


def patch_megatron(patcher: Patcher) -> None:
    """The table of contents: everything that the adaptation does to Megatron, in order."""
    import_megatron(patcher)

    # The mirrors subclass Megatron, so they can be imported only now.
    from megatron_npu import core, legacy, training

    core.patch_jit(patcher)
    core.patch_utils(patcher)
    core.patch_transformer_engine(patcher)
    core.patch_layer_specs(patcher)
    core.patch_norms(patcher)
    core.patch_fusions(patcher)
    core.patch_parallel_state(patcher)
    core.patch_model_parallel_config(patcher)
    core.patch_tensor_parallel(patcher)
    core.patch_pipeline_parallel(patcher)
    core.patch_cross_entropy(patcher)
    core.patch_transformer(patcher)
    core.patch_gated_delta_net(patcher)
    core.patch_models(patcher)
    core.patch_moe(patcher)
    core.patch_recomputation(patcher)
    core.patch_activation_offloading(patcher)
    core.patch_distributed(patcher)
    core.patch_optimizer(patcher)
    core.patch_fp8_utils(patcher)
    core.patch_rerun_state_machine(patcher)
    core.patch_timers(patcher)
    core.patch_dist_checkpointing(patcher)
    core.patch_datasets(patcher)
    core.patch_tokenizer(patcher)

    legacy.patch_legacy(patcher)

    training.patch_arguments(patcher)
    training.patch_yaml_arguments(patcher)
    training.patch_run_config(patcher)
    training.patch_global_vars(patcher)
    training.patch_initialize(patcher)
    training.patch_kernel_warmup(patcher)
    training.patch_signal_handler(patcher)
    training.patch_logging(patcher)
    training.patch_model_building(patcher)
    training.patch_gpt_builder(patcher)
    training.patch_checkpointing(patcher)
    training.patch_async_saving(patcher)
    training.patch_data_loaders(patcher)
    training.patch_utils(patcher)
    training.patch_training_loop(patcher)
