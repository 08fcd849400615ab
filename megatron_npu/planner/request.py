"""What the user asks of the planner, and how that becomes a search."""

from dataclasses import dataclass, field

from megatron_npu.backends.chips import OTHER_LINKS, chip_of
from megatron_npu.errors import OptionError
from megatron_npu.planner import search
from megatron_npu.planner.buffers import Buffers
from megatron_npu.planner.cost import Plan
from megatron_npu.planner.network import Network
from megatron_npu.planner.profile import Profile

_LARGEST = 1 << 20
# Upstream Megatron's defaults, as fields of Layout.
_DEFAULT_LAYOUT = {
    "tp": 1,
    "sp": False,
    "pp": 1,
    "ep": 1,
    "micro_batch": 1,
    "chunks": 1,
    "recomputed": 0,
    "distributed_optimizer": False,
}


@dataclass(frozen=True)
class Choices:
    """The flags of Megatron's that the user holds fixed. None leaves one to the planner."""

    tensor_model_parallel_size: int | None = None
    pipeline_model_parallel_size: int | None = None
    expert_model_parallel_size: int | None = None
    expert_tensor_parallel_size: int | None = None
    micro_batch_size: int | None = None
    sequence_parallel: bool | None = None
    use_distributed_optimizer: bool | None = None
    num_layer_list: list[int] | None = None
    num_layers_per_virtual_pipeline_stage: int | None = None
    recompute_granularity: str | None = None
    recompute_method: str | None = None
    recompute_num_layers: int | None = None

    def layout_fields(self, layers: int) -> dict[str, int]:
        """Return the fields of Layout that these flags fix, for a model of this many layers."""
        if self.expert_tensor_parallel_size not in (None, self.tensor_model_parallel_size):
            raise OptionError("Experts are modelled at the --tensor-model-parallel-size only.")
        fields = {
            "tp": self.tensor_model_parallel_size,
            "sp": self.sequence_parallel,
            "pp": self._pipeline_size(layers),
            "ep": self.expert_model_parallel_size,
            "micro_batch": self.micro_batch_size,
            "chunks": self._virtual_stages(layers),
            "recomputed": self._recomputed_layers(layers),
            "distributed_optimizer": self.use_distributed_optimizer,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _pipeline_size(self, layers: int) -> int | None:
        counts = self.num_layer_list
        if not counts:
            return self.pipeline_model_parallel_size
        if (
            sum(counts) != layers
            or self.pipeline_model_parallel_size not in (None, len(counts))
            or self.num_layers_per_virtual_pipeline_stage
        ):
            raise OptionError(f"--num-layer-list must share {layers} layers among plain stages.")
        return len(counts)

    def _virtual_stages(self, layers: int) -> int | None:
        per_stage = self.num_layers_per_virtual_pipeline_stage
        if not per_stage:
            return None
        ranks = self.pipeline_model_parallel_size
        if not ranks or layers % (ranks * per_stage):
            raise OptionError(
                f"Virtual stages need a pipeline size that, times theirs, divides {layers}."
            )
        return layers // (ranks * per_stage)

    def _recomputed_layers(self, layers: int) -> int | None:
        method = self.recompute_method
        if method is None and self.recompute_granularity:
            method = "uniform"
        if method != "uniform":
            return self.recompute_num_layers
        if self.recompute_num_layers not in (None, 1):
            raise OptionError("Uniform recomputation is modelled for --recompute-num-layers 1.")
        return layers


@dataclass(frozen=True)
class Request:
    """A training job to plan.

    Attributes:
        devices: the number of devices in the whole job.
        memory: the bytes of each device.
        global_batch_size: the samples in one step.
        devices_per_node: None for as many as the profiler had.
        intra_node_bandwidth: GB/s that a device sends within a node, or None to use the profile.
        inter_node_bandwidth: the same between nodes.
        choices: what the user holds fixed.
        exactly: give everything else Megatron's default, to cost one layout without a search.
        buffers: the sizes of HCCL's buffers, which count if the profile is an NPU's.
    """

    devices: int
    memory: int
    global_batch_size: int
    devices_per_node: int | None = None
    intra_node_bandwidth: float | None = None
    inter_node_bandwidth: float | None = None
    choices: Choices = field(default_factory=Choices)
    exactly: bool = False
    buffers: Buffers = field(default_factory=Buffers)

    def __post_init__(self) -> None:
        if self.devices > _LARGEST:
            raise OptionError(f"--devices is at most {_LARGEST}.")
        if self.global_batch_size > _LARGEST:
            raise OptionError(f"--global-batch-size is at most {_LARGEST}.")


def find_plans(profile: Profile, request: Request, count: int) -> list[Plan]:
    """Return up to `count` plans that meet the request, the fastest first."""
    return search.best_plans(profile, _network(profile, request), _job(profile, request), count)


def _network(profile: Profile, request: Request) -> Network:
    stated = {"within": request.intra_node_bandwidth, "between": request.inter_node_bandwidth}
    bandwidths = {kind: gigabytes * 1e9 for kind, gigabytes in stated.items() if gigabytes}
    per_node = request.devices_per_node or profile.hardware.ranks_per_node
    chip = chip_of(profile.hardware.device)
    assumed = chip.links if chip else OTHER_LINKS
    return Network(
        profile.links, bandwidths, per_node, request.devices, assumed, profile.hardware.rehearsed
    )


def _job(profile: Profile, request: Request) -> search.Job:
    layers = len(profile.model.layers)
    given = request.choices.layout_fields(layers)
    split = request.choices.num_layer_list
    if request.exactly:
        given = _DEFAULT_LAYOUT | given
        stages = given["pp"]
        if not split and given["chunks"] == 1 and layers % stages == 0:
            split = [layers // stages] * stages  # Megatron's even split, not the best one
    buffers = request.buffers if profile.hardware.backend == "npu" else None
    return search.Job(
        request.devices, request.memory, request.global_batch_size, given, split, buffers
    )
