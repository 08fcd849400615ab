"""Turn this process into one rank of a job that runs on shapes."""

import os

import torch

from megatron_npu.backends.redirect import assign, returning
from megatron_npu.emulator.environment import MEMORY_VARIABLE
from megatron_npu.rehearsal.device.operators import OnShapes
from megatron_npu.rehearsal.device.peers import Peers
from megatron_npu.rehearsal.device.recorder import Recorder
from megatron_npu.rehearsal.request import Request

# The device's memory, which is address space only. A job that does not fit must still run, to show
# by how much.
MOST_MEMORY = 2**41


def become_rank(rank: int, request: Request) -> tuple[Recorder, Peers]:
    """Call this before anything has used the device. It cannot be undone."""
    per_node = min(request.chip.links.devices_per_node, request.devices)
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # there is no launcher to meet at
    os.environ.update(
        {MEMORY_VARIABLE: str(MOST_MEMORY)},
        RANK=str(rank),
        WORLD_SIZE=str(request.devices),
        LOCAL_RANK=str(rank % torch.get_device_module("npu").device_count()),
        LOCAL_WORLD_SIZE=str(per_node),
        MASTER_ADDR="127.0.0.1",
    )
    for module in (torch.cuda, torch.get_device_module("npu")):  # some limits differ by chip
        assign(module, get_device_name=returning(request.chip.device_names[0]))
    recorder = Recorder()
    peers = Peers(recorder)
    peers.install()
    OnShapes(recorder, peers).__enter__()
    return recorder, peers
