"""One window of training steps under the Ascend profiler, or elsewhere under PyTorch's."""

from typing import Any

import torch


def create_profiler(
    backend: str,
    *,
    folder: str,
    worker: str,
    skip: int,
    record: int,
    level: str,
    with_cpu: bool,
    **collection: bool,
) -> Any:
    """Return a profiler that skips `skip` steps, warms up for one, and records `record` steps.

    `collection` holds further keywords of `torch.profiler.profile`, such as `record_shapes`.
    """
    api: Any = torch.profiler
    extras: dict[str, Any] = {}
    if backend == "npu":
        import torch_npu

        api = torch_npu.profiler
        # Above level 0 torch_npu would choose the same; at level 0 it warns of its own default.
        metrics = api.AiCMetrics.AiCoreNone if level == "level0" else api.AiCMetrics.PipeUtilization
        extras["experimental_config"] = api._ExperimentalConfig(
            profiler_level=getattr(api.ProfilerLevel, level.capitalize()), aic_metrics=metrics
        )
    # Shapes, stacks and allocations are all recorded on the host.
    on_host = with_cpu or any(collection.values())
    activities = {backend.upper(), "CPU"} if on_host else {backend.upper()}
    return api.profile(
        activities=[getattr(api.ProfilerActivity, name) for name in sorted(activities)],
        schedule=api.schedule(wait=0, warmup=1, active=record, repeat=1, skip_first=skip),
        on_trace_ready=api.tensorboard_trace_handler(folder, worker_name=worker),
        **collection,
        **extras,
    )
