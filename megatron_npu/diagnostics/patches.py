"""Find out what the adaptation does to the installed Megatron, for `megatron-npu patches`."""

import contextlib
import importlib

from megatron_npu.adaptor import Adaptation, exec_adaptation
from megatron_npu.patching.targets import is_installed


def adapt_and_check() -> Adaptation:
    """Adapt Megatron, and import `megatron.training` if it is installed.

    The patches of that package are applied and checked only as it is imported, so without the
    import one that no longer fits would go unnoticed.
    """
    adaptation = exec_adaptation()
    if is_installed("megatron.training"):
        with contextlib.suppress(ModuleNotFoundError):  # a checkout may lack its dependencies
            importlib.import_module("megatron.training")
    return adaptation
