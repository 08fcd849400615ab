"""Run ms-swift and verl unedited. They are hosts: frameworks that drive Megatron themselves.

On an NPU both import MindSpeed before Megatron. `megatron-npu host` puts a package of that name on
their path, which calls `adapt`.
"""

import functools
import os
from pathlib import Path

from megatron_npu.adaptor import exec_adaptation
from megatron_npu.hosts import bridges, versions


def host_environment() -> dict[str, str]:
    """Return this process's environment, with our `mindspeed` before any other."""
    folders = str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


@functools.cache
def adapt() -> None:
    """Adapt Megatron, and get ready for the libraries with which the hosts build their models."""
    versions.check_loaded_hosts()
    exec_adaptation()
    bridges.install()
