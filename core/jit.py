"""Run the functions that Megatron compiles eagerly, and leave `torch.compile` itself alone."""

import inspect
from collections.abc import Callable
from typing import Any

from megatron_npu.patching import Patcher
from megatron_npu.patching.targets import belongs_to_megatron, megatron_modules


def eager(func: Callable[..., Any]) -> Callable[..., Any]:
    """Stand in for the decorator `jit_fuser`, and return the function as it is."""
    return func


def patch_jit(patcher: Patcher) -> None:
    """Replace `jit_fuser`, and undo it on the functions that it has already decorated."""
    patcher.apply(
        "megatron.core.jit.jit_fuser",
        "replace",
        lambda: _run_eagerly(patcher),
        why="Compiling needs triton or a C++ compiler, so jit_fuser functions run eagerly",
    )


def _run_eagerly(patcher: Patcher) -> None:
    for module in megatron_modules():
        if "jit_fuser" in vars(module):
            patcher.assign(module, "jit_fuser", eager)
        # Importing Megatron has already decorated these.
        classes = [
            value
            for value in vars(module).values()
            if inspect.isclass(value) and value.__module__ == module.__name__
        ]
        for owner in (module, *classes):
            for name, value in list(vars(owner).items()):
                if (function := _uncompiled(value)) is not None:
                    patcher.swap(owner, name, function)


def _uncompiled(value: Any) -> Any:
    """Return the plain function behind one of Megatron's compiled ones, or else None."""
    if isinstance(value, staticmethod):
        function = _uncompiled(value.__func__)
        return None if function is None else staticmethod(function)
    if not (inspect.isfunction(value) and belongs_to_megatron(value)):
        return None
    # torch.compiler.disable leaves the same mark, and is harmless.
    if getattr(value, "_torchdynamo_disable", False):
        return None
    return getattr(value, "_torchdynamo_orig_callable", None)
