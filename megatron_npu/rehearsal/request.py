"""What the user asks of a rehearsal."""

from dataclasses import dataclass
from pathlib import Path

from megatron_npu.backends.chips import Chip
from megatron_npu.errors import OptionError

MOST_DEVICES = 1 << 16
HOST_MEMORY = 6 * 2**30


@dataclass(frozen=True)
class Request:
    """A job to rehearse.

    Attributes:
        flags: Megatron's, as the job's launch line has them.
        chip: with the memory and the links of the user's cluster.
        routing_skew: how many times its even share of tokens the busiest expert rank gets.
        document_length: the tokens of each packed document, or None for a quarter of a sequence.
        host_memory: the bytes of this machine that the rehearsal's processes may hold.
        trace: the file for a timeline, if one is wanted.
        profile: the folder for a profile that `megatron-npu plan` reads, if one is wanted.
    """

    flags: tuple[str, ...]
    devices: int
    chip: Chip
    routing_skew: float = 1.0
    document_length: int | None = None
    host_memory: int = HOST_MEMORY
    trace: Path | None = None
    profile: Path | None = None

    def __post_init__(self) -> None:
        if not self.flags:
            raise OptionError(
                "Give the job's flags: megatron-npu rehearse --devices 8 -- --num-layers 32 ..."
            )
        if not self.flags[0].startswith("--"):
            raise OptionError(
                f"The job's flags begin with {self.flags[0]!r}. Give only those that follow the "
                "script's name, without torchrun and its own."
            )
        if "--help" in self.flags:
            raise OptionError(
                "For the job's flags, see python -m megatron_npu.pretrain_gpt --help."
            )
        if self.devices > MOST_DEVICES:
            raise OptionError(f"--devices is at most {MOST_DEVICES}.")
        if self.routing_skew < 1:
            raise OptionError("--routing-skew is at least 1, which stands for even routing.")
        if self.trace and (self.trace.is_dir() or not self.trace.parent.is_dir()):
            raise OptionError(f"--trace {self.trace} must name a file in a folder that exists.")
