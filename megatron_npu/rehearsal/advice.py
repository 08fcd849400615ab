"""Which flags would lower the memory of a stage that does not fit."""

import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron_npu.log import size_text
from megatron_npu.planner.buffers import DEFAULT_MEGABYTES
from megatron_npu.rehearsal.report import Stage
from megatron_npu.rehearsal.request import MOST_DEVICES, Request
from megatron_npu.settings.options import get
from megatron_npu.settings.resolve import is_sharded

_SMALLER_HCCL_BUFFER = 64  # MB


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
    may_swap_the_optimizer: bool
    may_offload_attention: bool
    has_virtual_stages: bool
    recomputes_all: bool
    recomputes_the_cheap: bool  # norms or activation functions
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
        may_swap_the_optimizer=args.use_distributed_optimizer and args.bf16,
        may_offload_attention=get(args, "fine_grained_activation_offloading") is False,
        has_virtual_stages=bool(args.virtual_pipeline_model_parallel_size),
        recomputes_the_cheap=args.recompute_norm or args.recompute_activation_function,
        recomputes_all=(args.recompute_granularity, args.recompute_method) == ("full", "uniform"),
        dtype=str(args.params_dtype).removeprefix("torch."),
    )


@dataclass(frozen=True)
class Remedy:
    """A change to a job, and an upper estimate of the bytes that it saves.

    Attributes:
        added, removed: the flags to give after the job's own, and one to take from them.
        doubles_the_devices: whether it needs twice the devices.
        words: what to say of a change that is not made of flags.
    """

    saving: float
    added: str = ""
    removed: str = ""
    doubles_the_devices: bool = False
    words: str = ""

    def applied_to(self, request: Request) -> Request:
        flags = [flag for flag in request.flags if flag != self.removed] + self.added.split()
        devices = min(request.devices * (2 if self.doubles_the_devices else 1), MOST_DEVICES)
        return replace(request, flags=tuple(flags), devices=devices)

    def __str__(self) -> str:
        what = self.words or self.added
        if self.doubles_the_devices:
            what = f"Twice the devices, with {self.added or 'the same flags'},"
        if self.removed:
            what += f", in place of {self.removed},"
        return f"{what} saves up to {size_text(int(self.saving))}"


def remedies_for(request: Request, stages: list[Stage], settings: Settings) -> list[Remedy]:
    """Return what would help the fullest stage, the largest saving first.

    Megatron may refuse some of them for this job, which is for the caller to find out.
    """
    fullest = max(stages, key=lambda stage: stage.needed_bytes)
    buffer = int(os.environ.get("HCCL_BUFFSIZE") or DEFAULT_MEGABYTES)
    remedies = [
        *_for_activations(fullest.activation_bytes, settings, request),
        *_by_another_layout(fullest, stages, settings),
        Remedy(
            fullest.hccl_bytes * (1 - _SMALLER_HCCL_BUFFER / max(buffer, 1)),
            words=f"HCCL_BUFFSIZE={_SMALLER_HCCL_BUFFER}",
        ),
    ]
    worthwhile = [each for each in remedies if each.saving >= fullest.needed_bytes / 100]
    return sorted(worthwhile, key=lambda remedy: -remedy.saving)


def _for_activations(size: int, job: Settings, request: Request) -> Iterator[Remedy]:
    if not job.recomputes_all:
        flags = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
        selective = "--recompute-activations"
        yield Remedy(size, flags, removed=selective if selective in request.flags else "")
    if not (job.recomputes_all or job.recomputes_the_cheap):
        yield Remedy(size / 3, "--recompute-norm --recompute-activation-function")
    if job.may_offload_attention and not job.recomputes_all:
        yield Remedy(size / 3, "--swap-attention")
    if job.micro_batch_size > 1:
        yield Remedy(size * (1 - 1 / job.micro_batch_size), "--micro-batch-size 1")
    if job.tp > 1 and not job.sequence_parallel:
        yield Remedy(size * (1 - 1 / job.tp), "--sequence-parallel")
    yield Remedy(size / 2, f"--context-parallel-size {2 * job.cp}")


def _by_another_layout(stage: Stage, stages: list[Stage], job: Settings) -> Iterator[Remedy]:
    state = stage.weight_bytes + stage.gradient_bytes + stage.optimizer_bytes
    replicas, more_stages = job.dp * job.cp, f"--pipeline-model-parallel-size {2 * job.pp}"
    if job.may_swap_the_optimizer:
        yield Remedy(stage.optimizer_bytes, "--swap-optimizer")
    if job.shards_the_optimizer:
        yield Remedy(stage.optimizer_bytes / 2, doubles_the_devices=True)
        state -= stage.optimizer_bytes  # on the same devices, the share of each stays as it is
    else:
        yield Remedy(stage.optimizer_bytes * (1 - 1 / replicas), "--use-distributed-optimizer")
        yield Remedy(state / 2, more_stages, doubles_the_devices=True)
    more_tensor_ranks = f"--tensor-model-parallel-size {2 * job.tp} --sequence-parallel"
    yield Remedy((state + stage.activation_bytes) / 2, more_tensor_ranks)
    yield Remedy(state / 2, more_stages)
    if job.experts:
        yield Remedy(state / 2, f"--expert-model-parallel-size {2 * job.ep}")
    if not job.has_virtual_stages:
        mean = sum(each.needed_bytes for each in stages) / len(stages)
        words = "--num-layer-list, with fewer layers on this stage,"
        yield Remedy(stage.needed_bytes - mean, words=words)
