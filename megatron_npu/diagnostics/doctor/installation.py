"""Check that the installed packages fit each other.

Nothing here imports torch, which may not load.
"""

import importlib.metadata
import importlib.util
import os
import platform
import re
from pathlib import Path

import psutil
from packaging.version import Version

from megatron_npu import releases
from megatron_npu.backends import BACKEND_VARIABLE
from megatron_npu.diagnostics.doctor.findings import Finding
from megatron_npu.errors import SetupError

REINSTALL = "Install the versions that the lines above ask for, in a new virtual environment."
_ASCEND_TABLE = "https://github.com/Ascend/pytorch"
OLDEST_RELEASE = "7.2.0"
OLDEST_WHEEL = Version("2.6.0.post3")

# Ascend's releases, the CANN that each was built for, and their torch_npu wheels.
ASCEND_RELEASES = {
    ("26.2.0", None): ("2.13.0",),
    ("26.1.0", "9.1.0"): ("2.12.0", "2.11.0", "2.10.0.post4", "2.9.0.post6", "2.7.1.post8"),
    ("26.0.0", "9.0.0"): ("2.9.0.post2", "2.8.0.post4", "2.7.1.post4"),
    ("7.3.0", "8.5.0"): ("2.9.0", "2.8.0.post2", "2.7.1.post2", "2.6.0.post5"),
    ("7.2.0", "8.3.RC1"): ("2.8.0", "2.7.1", "2.6.0.post3"),
    ("7.1.0", "8.2.RC1"): ("2.6.0",),
}
# The variables that the report shows. Others may hold addresses or secrets.
_VARIABLES = re.compile(
    "ASCEND_(RT_VISIBLE_DEVICES|LAUNCH_BLOCKING)|(P2P_)?HCCL_(BUFFSIZE|DETERMINISTIC|.*TIMEOUT|.*PORT.*)"
    "|PYTORCH_NPU_ALLOC_CONF|TASK_QUEUE_ENABLE|CPU_AFFINITY_CONF|INF_NAN_MODE_ENABLE"
    "|TORCH_NPU_(USE_COMPATIBLE_IMPL|FALLBACK_CPU_DISABLE)|MEGATRON_NPU_(BACKEND|DISABLE_OPS)"
)
_HCCL_BASE_PORT = "60000"
_HCCL_PORTS = 16


def examine() -> list[Finding]:
    """Return the findings that need neither torch nor a device."""
    system = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    return [
        Finding("megatron_npu", "ok", _version("megatron-npu") or "not installed as a package"),
        Finding("Python", "ok", system),
        _torch(),
        _torch_npu(),
        _megatron(),
        _environment(),
    ]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _torch() -> Finding:
    if version := _version("torch"):
        return Finding("torch", "ok", version)
    return Finding("torch", "fail", "not installed", "Install torch.")


def _is_cuda_build(torch: str) -> bool:
    spec = importlib.util.find_spec("torch")  # on PyPI the version does not tell
    folder = Path(spec.origin).parent if spec and spec.origin else Path()
    return "cu" in (Version(torch).local or "") or (folder / "lib/libtorch_cuda.so").exists()


def _release_of(wheel: str) -> tuple[str | None, str | None]:
    """Return Ascend's release of a torch_npu wheel and its CANN version, where we know them."""
    public = Version(wheel).public
    for release_and_cann, wheels in ASCEND_RELEASES.items():
        if public in wheels:
            return release_and_cann
    return None, None


def _torch_npu() -> Finding:
    wheel, torch = _version("torch_npu"), _version("torch")
    if wheel is None or os.environ.get(BACKEND_VARIABLE) in ("cpu", "cuda"):
        return Finding("torch_npu", "off", f"{wheel}, not in use" if wheel else "not installed")
    base = Version(wheel).base_version
    release, _ = _release_of(wheel)
    detail = f"{wheel}, of Ascend's release {release}" if release else wheel
    if torch and (Version(torch).base_version != base or _is_cuda_build(torch)):
        remedy = f"Install the CPU build of torch {base}."
        return Finding("torch_npu", "fail", f"{detail}, does not fit torch {torch}", remedy)
    if Version(wheel) < OLDEST_WHEEL:
        remedy = f"Install a wheel of release {OLDEST_RELEASE} or later; see {_ASCEND_TABLE}."
        return Finding("torch_npu", "fail", f"{detail}, is too old", remedy)
    return Finding("torch_npu", "ok", detail)


def cann(installed: str) -> Finding:
    """Judge the installed CANN version against the one that torch_npu was built for."""
    wheel = _version("torch_npu") or "0"
    _, wanted = _release_of(wheel)
    found = re.match(r"\d+\.\d+", installed)
    if not (found and wanted):
        detail = (
            f"{installed or 'version unknown'}; we cannot tell whether it fits torch_npu {wheel}"
        )
        return Finding("CANN", "warn", detail, f"Look the pair up at {_ASCEND_TABLE}.")
    have, want = Version(found[0]).release, Version(wanted).release[:2]
    if have == want:
        return Finding("CANN", "ok", installed)
    detail = f"{installed}, but torch_npu {wheel} was built for {wanted}"
    remedy = f"Install CANN {wanted}, or the torch_npu that {_ASCEND_TABLE} lists for yours."
    return Finding("CANN", "fail" if have < want else "warn", detail, remedy)


def _megatron() -> Finding:
    try:
        version, folder = releases.find_megatron()
        releases.check_megatron(version, folder)
    except SetupError as error:
        return Finding.of_error("Megatron", error, "")
    training = "with" if Path(folder.parent, "training").is_dir() else "without"
    detail = f"{version} in {folder.parent}, {training} megatron.training"
    if releases.is_known(version):
        return Finding("Megatron", "ok", detail)
    return Finding("Megatron", "warn", detail, f"The newest that we test is {releases.NEWEST}.")


def _environment() -> Finding:
    names = sorted(filter(_VARIABLES.fullmatch, os.environ))
    detail = " ".join(f"{name}={os.environ[name]}" for name in names) or "no Ascend variable is set"
    if os.environ.get("INF_NAN_MODE_ENABLE") == "0":
        remedy = (
            "Unset INF_NAN_MODE_ENABLE: with 0 overflows saturate, and loss scaling misses them."
        )
        return Finding("environment", "warn", detail, remedy)
    return Finding("environment", "ok", detail)


def hccl_ports() -> Finding:
    """Check that HCCL's ports are free, since HCCL itself would fail to bind only much later."""
    base = os.environ.get("HCCL_IF_BASE_PORT", _HCCL_BASE_PORT)
    if "HCCL_HOST_SOCKET_PORT_RANGE" in os.environ or not base.isdecimal():
        return Finding("HCCL ports", "off", "HCCL chooses among the ports that you have set")
    ports = range(int(base), int(base) + _HCCL_PORTS)
    taken = sorted({c.laddr[1] for c in psutil.net_connections("tcp") if c.laddr} & set(ports))
    if not taken:
        return Finding("HCCL ports", "ok", f"{ports[0]} to {ports[-1]} are free")
    remedy = "Set HCCL_HOST_SOCKET_PORT_RANGE=auto and HCCL_NPU_SOCKET_PORT_RANGE=auto."
    return Finding("HCCL ports", "warn", f"in use: {', '.join(map(str, taken))}", remedy)
