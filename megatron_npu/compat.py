"""Every difference between Megatron's releases that our code meets at run time, by name.

Other modules ask `if compat.HAS_ALLTOALL_SEQ:` or call a function here, and never compare
versions or inspect a signature themselves. Which patches a release gets is another matter: each
patch states that in its `releases`, which may be one of the traits below.
"""

import functools

from megatron_npu.releases import Releases, find_megatron


@functools.cache
def release() -> str:
    """The version of the installed Megatron, such as "0.21.0"."""
    return find_megatron()[0]


class Trait(Releases):
    """A range of releases that is true if the installed Megatron is among them."""

    def __bool__(self) -> bool:
        return release() in self


# megatron.core: layers, parallelism and the optimizer.


# Settings that only some releases honour.

HAS_ALLTOALL_SEQ = Trait(before="0.13")


# megatron.training.
