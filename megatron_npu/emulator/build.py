"""Compile the emulator once into a cache. Nothing here imports torch, which may not load yet."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from megatron_npu.emulator.cann import build_cann
from megatron_npu.emulator.toolchain import SOURCES, run_tool
from megatron_npu.errors import SetupError

# The emulator uses private interfaces of both, so it takes exactly this pair.
VERSION = "2.13.0"
KERNELS = "libaten_kernels.so"


def built_emulator() -> Path:
    """Return the folder that holds `cann/` and the kernels' library. Build it if need be."""
    torch, torch_npu = _installed("torch"), _installed("torch_npu")
    if (torch / "lib" / "libtorch_cuda.so").exists():
        raise SetupError(
            f"torch_npu cannot load beside a CUDA build of torch. Install torch=={VERSION}+cpu."
        )
    home = _cache() / f"emulator-{_fingerprint()}"
    if home.is_dir():
        return home
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its holder dies, and the folder appears only whole.
        with FileLock(home.with_suffix(".lock")):
            if not home.is_dir():
                _build(home, torch, torch_npu)
    except OSError as error:
        raise SetupError(
            f"Cannot build the emulator in {home.parent}: {error}. "
            "Set MEGATRON_NPU_CACHE to a folder that you can write to."
        ) from None
    return home


def _build(home: Path, torch: Path, torch_npu: Path) -> None:
    print(f"megatron-npu: compiling the emulator into {home}, once.", file=sys.stderr, flush=True)
    for abandoned in home.parent.glob(f"{home.name}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # A name of our own, since the compiler of a killed build may still be writing to its.
    partial = home.with_suffix(f".partial-{os.getpid()}")
    build_cann(partial / "cann", torch_npu)
    includes = (torch / "include", torch_npu / "include", torch_npu / "include/third_party/acl/inc")
    run_tool(
        "CXX",
        *("-std=c++20", "-O1", "-shared", "-fPIC"),
        *(f"-isystem{folder}" for folder in includes),
        *(SOURCES / "aten_kernels.cpp", "-o", partial / KERNELS),
        *(f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"),
        *(f"-L{torch_npu / 'lib'}", "-ltorch_npu", f"-L{partial / 'cann/lib64'}", "-lascendcl"),
    )
    partial.rename(home)


def _installed(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    version = spec and importlib.metadata.version(package)
    if not (spec and spec.origin and version and Version(version).base_version == VERSION):
        found = f"{version} is installed" if version else "it is not installed"
        raise SetupError(
            f"The emulator needs {package} {VERSION}, but {found}. Install torch=={VERSION}+cpu "
            f"and torch-npu=={VERSION}, best in an environment of their own."
        )
    return Path(spec.origin).parent


def _cache() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MEGATRON_NPU_CACHE") or user_cache / "megatron_npu").absolute()


def _fingerprint() -> str:
    """Return a hash of all that the build depends on, so that a stale build is never used."""
    versions = [importlib.metadata.version(package) for package in ("torch", "torch_npu")]
    digest = hashlib.sha256(repr((versions, platform.machine(), platform.libc_ver())).encode())
    for source in (*sorted(SOURCES.iterdir()), Path(__file__), Path(__file__).with_name("cann.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
