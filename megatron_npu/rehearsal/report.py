"""What a rehearsal finds. The fields' names are the keys of `rehearse --json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """The memory of one pipeline stage's first rank.

    The first three sizes count tensors only, as Megatron's report does. The next four add up to
    `peak_bytes`, and `activation_bytes` includes temporary tensors and caches.
    """

    rank: int
    resting_bytes: int  # after the first step
    first_peak_bytes: int  # from the start to the end of the first step
    peak_bytes: int  # of a later step
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    hccl_bytes: int
    pinned_host_bytes: int

    @property
    def needed_bytes(self) -> int:
        return max(self.first_peak_bytes, self.peak_bytes) + self.hccl_bytes


@dataclass(frozen=True)
class Finding:
    """Something slow that a step does at one place."""

    what: str
    line: str
    count: int  # in a step, on the stage that does it most often


@dataclass(frozen=True)
class Report:
    """A job's memory, and its modelled time.

    Attributes:
        excess_bytes: by how much the fullest stage exceeds `memory_bytes`, or 0.
        advice: flags that would lower the fullest stage's memory, if it does not fit.
        seconds: where the step goes, as the mean over the stages.
        operations: how many kernels each operator launches in a step, for each stage.
        fallbacks: why each fused operator has run in its PyTorch form.
        notes: what the job would log about its flags, and what the rehearsal has made up.
    """

    fits: bool
    step_seconds: float
    mfu: float
    seconds: dict[str, float]
    stages: list[Stage]
    chip: str
    devices: int
    memory_bytes: int
    excess_bytes: int
    advice: list[str]
    micro_batches: int
    tokens_per_second: float
    operations: list[dict[str, int]]
    fallbacks: list[str]
    on_ai_cpu: list[Finding]
    host_syncs: list[Finding]
    notes: list[str]
    times: str = "modelled"
