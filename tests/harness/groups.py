"""Make process groups cheap in processes that build many models."""

import functools
import os

import torch.distributed as dist


@functools.cache
def reuse_groups():
    """Keep one group per role and set of ranks, since old models hold theirs."""
    new_group, destroy, groups = dist.new_group, dist.destroy_process_group, {}

    def reused(ranks=None, **kwargs):
        key = ranks and tuple(ranks), kwargs.get("backend"), kwargs.get("group_desc")
        if key not in groups:
            groups[key] = new_group(ranks, **kwargs)
        return groups[key]

    dist.new_group = reused
    dist.destroy_process_group = lambda group=None: destroy() if group is None else None
    _share_one_gloo_device()


def _share_one_gloo_device():
    """Each group would start a thread that polls, and idle pools would take half the machine."""
    gloo, init = dist.ProcessGroupGloo, dist.ProcessGroupGloo.__init__
    device = gloo.create_device(interface=os.environ["GLOO_SOCKET_IFNAME"])

    def shared(self, store, rank, size, timeout):
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [device], timeout, 2
        init(self, store, rank, size, options)

    gloo.__init__ = shared
