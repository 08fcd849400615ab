"""Which flags would lower the memory of a stage that does not fit."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_npu.log import size_text
from megatron_npu.rehearsal.report import Stage
from megatron_npu.settings.resolve import is_sharded

_SMALLER_HCCL_BUFFER = 64  # MB, against HCCL's 200


@dataclass(frozen=True)
class Settings:
    """Those of a job's arguments on which its memory and its speed depend most."""

    tp: int
    pp: int
    dp: int
    cp: int
    ep: int
    experts: int
    sequence_parallel: bool
    micro_batch_size: int
    sequence_length: int
    shards_the_optimizer: bool
    recomputes_all: bool
    dtype: str


def settings_of(args: Namespace) -> Settings:
    return Settings(
        tp=args.tensor_model_parallel_size,
        pp=args.pipeline_model_parallel_size,
        dp=args.data_parallel_size,
        cp=args.context_parallel_size,
        ep=args.expert_model_parallel_size,
        experts=args.num_experts or 0,
        sequence_parallel=args.sequence_parallel,
        micro_batch_size=args.micro_batch_size,
        sequence_length=args.seq_length,
        shards_the_optimizer=args.use_distributed_optimizer or is_sharded(args),
        recomputes_all=(args.recompute_granularity, args.recompute_method) == ("full", "uniform"),
        dtype=str(args.params_dtype).removeprefix("torch."),
    )


def advice_for(stages: list[Stage], settings: Settings) -> list[str]:
    """Return what would help the fullest stage, the largest saving first. Savings are estimates."""
    fullest = max(stages, key=lambda stage: stage.needed_bytes)
    remedies = sorted(_remedies(fullest, stages, settings), key=lambda remedy: -remedy[0])
    worthwhile = [each for each in remedies if each[0] >= fullest.needed_bytes / 100]
    return [f"{what} saves up to {size_text(int(size))}" for size, what in worthwhile]


def _remedies(stage: Stage, stages: list[Stage], job: Settings) -> Iterator[tuple[float, str]]:
    state = stage.weight_bytes + stage.gradient_bytes + stage.optimizer_bytes
    activations, replicas = stage.activation_bytes, job.dp * job.cp
    if not job.shards_the_optimizer and replicas > 1:
        yield stage.optimizer_bytes * (1 - 1 / replicas), "--use-distributed-optimizer"
    if not job.recomputes_all:
        flags = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
        yield activations, flags
    if job.micro_batch_size > 1:
        yield activations * (1 - 1 / job.micro_batch_size), "--micro-batch-size 1"
    if job.tp > 1 and not job.sequence_parallel:
        yield activations * (1 - 1 / job.tp), "--sequence-parallel"
    # On the same devices, a sharded optimizer's share of each stays as it is.
    unsharded = state - stage.optimizer_bytes if job.shards_the_optimizer else state
    if job.dp % 2 == 0:
        yield (unsharded + activations) / 2, f"--tensor-model-parallel-size {2 * job.tp}"
        yield unsharded / 2, f"--pipeline-model-parallel-size {2 * job.pp}"
        yield activations / 2, f"--context-parallel-size {2 * job.cp}"
    if job.experts and job.experts % (2 * job.ep) == 0 and replicas % (2 * job.ep) == 0:
        yield unsharded / 2, f"--expert-model-parallel-size {2 * job.ep}"
    if job.shards_the_optimizer:
        yield stage.optimizer_bytes / 2, "Twice the devices, with the same flags,"
    else:
        yield state / 2, f"Twice the devices, with --pipeline-model-parallel-size {2 * job.pp},"
    mean = sum(each.needed_bytes for each in stages) / len(stages)
    yield stage.needed_bytes - mean, "--num-layer-list, with fewer layers on this stage,"
    yield (
        stage.hccl_bytes * (1 - _SMALLER_HCCL_BUFFER / 200),
        f"HCCL_BUFFSIZE={_SMALLER_HCCL_BUFFER}",
    )
