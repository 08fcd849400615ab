"""The hosts import this before Megatron."""

from megatron_npu import hosts

hosts.adapt()


def repatch(settings: object) -> None:
    """Nothing needs patching again, since each module reads its config as it is built."""
