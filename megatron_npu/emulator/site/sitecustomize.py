"""Python runs this at start-up under `megatron-npu emulate`: hook the import of torch_npu."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def _then_emulate() -> Iterator[None]:
    yield
    importlib.import_module("megatron_npu.emulator.install").install()


def _run_the_one_we_shadow() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.origin is not None:
        runpy.run_path(spec.origin, run_name="sitecustomize")


_run_the_one_we_shadow()
if importlib.util.find_spec("megatron_npu") is not None:  # the command may start other Pythons
    from megatron_npu.patching.import_hook import ImportHook

    ImportHook(lambda name: name == "torch_npu", _then_emulate).install()
