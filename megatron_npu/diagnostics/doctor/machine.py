"""Run the doctor's checks that need the device, in an order where each builds on those before."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from megatron_npu import Adaptation, backends
from megatron_npu.backends import cluster, npu
from megatron_npu.backends.groups import process_group
from megatron_npu.diagnostics.doctor import collectives, installation, operators, training
from megatron_npu.diagnostics.doctor.findings import Finding, attempt
from megatron_npu.diagnostics.doctor.team import COLLECTIVE_TIMEOUT, Team
from megatron_npu.ops import usage
from megatron_npu.settings import options

_NO_DEVICE = "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES, and start one rank per device."
_NO_LINK = (
    "Check HCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and the firewall, and that no other job uses "
    "these devices or ports."
)
_NO_TRAINING = (
    "Run again with ASCEND_LAUNCH_BLOCKING=1, which names the operator at fault, and report it."
)


def examine(adaptation: Adaptation, team: Team, installed: list[Finding]) -> Iterator[Finding]:
    """Yield each finding, merged over all ranks. Stop at a failure that the rest depend on.

    `installed` holds this rank's findings about its packages, which come first.
    """
    for finding in installed:
        yield team.merge(finding, must_agree=True)
    if adaptation.emulated:
        yield Finding("CANN", "off", "emulated on host memory: nothing below ran on an NPU")
    elif adaptation.backend == "npu":
        yield team.merge(installation.cann(npu.cann_version()), must_agree=True)
    if adaptation.backend == "npu":
        yield team.merge(installation.hccl_ports())
    devices = team.merge(attempt("devices", lambda: _devices(adaptation), _NO_DEVICE))
    yield devices
    if devices.status == "fail":
        return

    if adaptation.backend == "npu" and team.size > 1:
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        yield team.merge(device_order(team.rank, local_rank, torch.cuda.device_count()))
    broken: list[str] = []
    for name, check in operators.CHECKS.items():
        yield _operator(team, name, check, broken)
    with contextlib.ExitStack() as stack:
        for finding in _examine_group(team, stack, broken):
            yield finding
            if finding.status == "fail":  # the ranks may be out of step from here on
                stack.pop_all()  # so that nothing waits to destroy the process group
                return
        yield team.merge(attempt("training", lambda: training.check(_off(broken)), _NO_TRAINING))


def _examine_group(team: Team, stack: contextlib.ExitStack, broken: list[str]) -> Iterator[Finding]:
    """Join a process group, which lasts as long as `stack`, and check its collectives."""
    if team.size > 1 and team.rank == 0:  # HCCL's watchdog ends a process that is stuck
        print(f"Next are the collectives. If the ranks die in them: {_NO_LINK}", file=sys.stderr)
    yield team.merge(attempt("process group", lambda: _join(team, stack), _NO_LINK))
    if team.size == 1:
        yield Finding("collectives", "off", "one rank; run the doctor under torchrun for these")
        return
    for name, check in collectives.CHECKS.items():
        yield team.merge(attempt(name, check, _NO_LINK))
    if team.size % 2 == 0:
        for name, check in collectives.OPERATOR_CHECKS.items():
            yield _operator(team, name, check, broken)


def _devices(adaptation: Adaptation) -> str:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    torch.ones(1, device="cuda").item()
    if adaptation.backend == "cpu":
        return "the cpu backend: nothing below ran on an NPU"
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
    count, name = torch.cuda.device_count(), torch.cuda.get_device_name()
    return f"the {adaptation.backend} backend: {count} x {name}, {free:.1f} of {total:.1f} GiB free"


def device_order(rank: int, local_rank: int, devices: int) -> Finding:
    """On CANN 9, torch_npu starts a batch of sends on the device `rank % device_count`."""
    if rank % devices == local_rank:
        return Finding("device order", "ok", "each rank's device is its rank modulo the devices")
    detail = (
        f"rank {rank} uses device {local_rank} of {devices}, and torch_npu would start its "
        f"pipeline's sends on device {rank % devices}"
    )
    remedy = "List exactly the devices that the job uses in ASCEND_RT_VISIBLE_DEVICES on each node."
    return Finding("device order", "warn", detail, remedy)


def _join(team: Team, stack: contextlib.ExitStack) -> str:
    if backends.activate().name == "npu":  # as a job does
        cluster.set_defaults(int(COLLECTIVE_TIMEOUT.total_seconds()))
    store = dist.PrefixStore("group", team.store)
    stack.enter_context(process_group(store, team.rank, team.size, timeout=COLLECTIVE_TIMEOUT))
    return f"{dist.get_backend()}, of size {team.size}"


def _off(broken: list[str]) -> list[str]:
    """Return the operators that the user has switched off, followed by the `broken` ones."""
    return [*(options.default("disable_ops") or ()), *broken]


def _operator(team: Team, name: str, check: Callable[[], str], broken: list[str]) -> Finding:
    """Check one fused operator and say in which form it ran. Add it to `broken` if it fails."""
    if name in _off([]):
        return team.merge(Finding(name, "off", "switched off by MEGATRON_NPU_DISABLE_OPS"))
    names = ",".join(_off([*broken, name]))
    remedy = f"Set MEGATRON_NPU_DISABLE_OPS={names}, or pass --disable-ops {names}."
    usage.forms.pop(name, None)
    usage.fallbacks.pop(name, None)
    finding = attempt(name, check, remedy)
    if name in usage.forms:
        finding.detail = f"{', '.join(sorted(usage.forms[name]))}: {finding.detail}"
    if finding.status == "ok" and name in usage.fallbacks:
        why = "; ".join(sorted(usage.fallbacks[name]))
        finding = Finding(name, "warn", f"{why}, so another form ran: {finding.detail}")
    finding = team.merge(finding)
    if finding.status == "fail":
        broken.append(name)
    return finding
