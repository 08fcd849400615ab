"""Ascend's chips and the links between them, from the constants of Ascend's msmodeling.

These are modelling constants, and no datasheet. An Atlas A3 device is one die of a card, and we
infer which of its two grades a device's name means from the number of cores.
"""

from dataclasses import dataclass

_GIB, _TIB = 2**30, 2**40


@dataclass(frozen=True)
class Links:
    """How a cluster's devices are joined. Bandwidths are the bytes a second that a device sends.

    In a mesh each pair of devices has a link of its own, so a device reaches `within` only when it
    uses all of its `mesh_links`.
    """

    devices_per_node: int
    within: float
    between: float
    mesh_links: int = 1

    def among(self, devices: int) -> float:
        """Return the bandwidth of a device among this many of one node."""
        return self.within * min(max(devices - 1, 1) / self.mesh_links, 1)


@dataclass(frozen=True)
class Chip:
    """A kind of device.

    Attributes:
        name: what `--chip` calls it.
        device_names: how the names that torch_npu reports for it begin.
        memory: the bytes that a process can use. PyTorch sees about 61 GiB of the 64.
    """

    name: str
    device_names: tuple[str, ...]
    fp16_tflops: float
    bf16_tflops: float
    links: Links
    memory: int = 61 * _GIB
    memory_bandwidth: float = 1.6 * _TIB
    host_bandwidth: float = 25e9  # assumed, for PCIe 4.0 with 16 lanes

    def tflops(self, dtype: str) -> float:
        """Return the peak of dense GEMMs in "float16", "bfloat16" or "float32"."""
        peaks = {"float16": self.fp16_tflops, "bfloat16": self.bf16_tflops}
        return peaks.get(dtype, self.fp16_tflops / 4)


_A2 = Links(8, within=196e9, between=25e9, mesh_links=7)  # between nodes, a 200 Gb/s port
_A3 = Links(16, within=196e9, between=196e9)  # all nodes in one SuperPoD
# For a device that is none of these chips.
OTHER_LINKS = Links(8, within=50e9, between=25e9)

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("910B2", ("Ascend910B2",), 376.0, 353.9, _A2),
        Chip("910B3", ("Ascend910B3",), 313.0, 294.9, _A2),
        Chip("910B4", ("Ascend910B4",), 280.0, 245.8, _A2),
        Chip("A3-752T", ("Ascend910_938",), 376.0, 353.9, _A3),
        Chip("A3-560T", ("Ascend910_937", "Ascend910_936"), 280.0, 245.8, _A3),
    )
}
ALIASES = {"A2": "910B2", "A3": "A3-752T", "910B": "910B2", "910C": "A3-752T"}


def chip_of(device_name: str) -> Chip | None:
    """Return the chip of a device that torch_npu names so, or None if we do not know it."""
    known = (chip for chip in CHIPS.values() if device_name.startswith(chip.device_names))
    return next(known, None)


def peak_tflops(device_name: str, *, bf16: bool) -> float | None:
    """Return a device's peak in bf16 or else in fp16, or None for a device that we do not know."""
    chip = chip_of(device_name)
    return chip.tflops("bfloat16" if bf16 else "float16") if chip else None
