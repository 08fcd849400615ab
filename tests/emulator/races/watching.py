"""Run a function on ranks that have the race detector, and return what it found."""

import pkgutil

import torch


def install():
    from megatron_npu.emulator.races import hooks

    hooks.install()


def _findings_of(function, *args):
    from megatron_npu.emulator.races import findings

    torch.npu.synchronize()
    findings.FOUND.clear()
    pkgutil.resolve_name(function)(*args)
    torch.npu.synchronize()
    return list(findings.FOUND)


def found(pool, function, *args):
    """The findings of all ranks."""
    name = f"{function.__module__}:{function.__name__}"
    return [finding for own in pool.call_all(_findings_of, name, *args) for finding in own]
