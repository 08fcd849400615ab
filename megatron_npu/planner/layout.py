"""A parallel layout, and the flags that ask Megatron for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The sizes of tensor, pipeline, data and expert parallelism, and what goes with them."""

    tp: int
    sp: bool
    pp: int
    dp: int
    ep: int
    micro_batch: int  # the samples in one
    micro_batches: int  # in one step
    chunks: int  # virtual stages on each rank
    recomputed: int  # the first layers of each stage
    distributed_optimizer: bool
    has_experts: bool

    def flags(self, layers: list[int]) -> list[str]:
        """Return Megatron's flags for this layout. `layers` counts each stage's, virtual or not."""
        flags: list[object] = ["--tensor-model-parallel-size", self.tp]
        if self.sp:
            flags += ["--sequence-parallel"]
        flags += ["--pipeline-model-parallel-size", self.pp]
        if len(set(layers)) > 1:
            flags += ["--num-layer-list", ",".join(map(str, layers))]
        if self.chunks > 1:
            flags += ["--num-layers-per-virtual-pipeline-stage", layers[0]]
        if self.has_experts:
            flags += ["--expert-model-parallel-size", self.ep]
            flags += ["--expert-tensor-parallel-size", self.tp]
        flags += ["--micro-batch-size", self.micro_batch]
        flags += ["--global-batch-size", self.micro_batch * self.micro_batches * self.dp]
        if self.distributed_optimizer:
            flags += ["--use-distributed-optimizer"]
        if self.recomputed > 0:
            flags += ["--recompute-granularity", "full"]
            if self.recomputed >= max(layers):
                flags += ["--recompute-method", "uniform", "--recompute-num-layers", 1]
            else:
                flags += ["--recompute-method", "block", "--recompute-num-layers", self.recomputed]
        return [str(word) for word in flags]
