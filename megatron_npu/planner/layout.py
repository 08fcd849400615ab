"""A way to train, and the flags that ask Megatron for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tp: int
    sp: bool
    pp: int
    dp: int
    ep: int
    micro_batch: int
    micro_batches: int
    chunks: int  # virtual stages on each rank
    recomputed: int  # the first layers of each stage
    distributed_optimizer: bool
    has_experts: bool

    def flags(self, layers: list[int]) -> list[str]:
        """`layers` are those of each stage, virtual ones too."""
        flags = {
            f"--tensor-model-parallel-size {self.tp}": True,
            "--sequence-parallel": self.sp,
            f"--pipeline-model-parallel-size {self.pp}": True,
            f"--num-layer-list {','.join(map(str, layers))}": len({*layers}) > 1,
            f"--num-layers-per-virtual-pipeline-stage {layers[0]}": self.chunks > 1,
            f"--expert-model-parallel-size {self.ep}": self.has_experts,
            f"--expert-tensor-parallel-size {self.tp}": self.has_experts,
            f"--micro-batch-size {self.micro_batch}": True,
            f"--global-batch-size {self.micro_batch * self.micro_batches * self.dp}": True,
            "--use-distributed-optimizer": self.distributed_optimizer,
        }
        method = "uniform 1" if self.recomputed >= max(layers) else f"block {self.recomputed}"
        recompute = "--recompute-granularity full --recompute-method {} --recompute-num-layers {}"
        flags[recompute.format(*method.split())] = self.recomputed > 0
        return [word for flag, is_set in flags.items() if is_set for word in flag.split()]
