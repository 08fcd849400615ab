"""Create a virtual environment with what the demo or the tests need, unless it is there.

    python scripts/provision.py demo FOLDER
    python scripts/provision.py test FOLDER MEGATRON_RELEASE

A requirements file cannot say "the CPU build of torch, from whichever index has it", nor install
a Megatron that declares a newer Python than it needs.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
TORCH = "2.13.0"
OLDER_TORCH_NPU = ("2.7.1", "2.9.0")
TORCH_SOURCES = (
    [f"torch=={TORCH}+cpu"],
    [f"torch=={TORCH}+cpu", "--index-url=https://download.pytorch.org/whl/cpu", "--retries=1"],
    [f"torch=={TORCH}"],  # macOS's only build; on Linux a CUDA one, which the emulator refuses
)


def pip(environment: Path, *arguments: object, check: bool = True) -> bool:
    command = [environment / "bin/python", "-m", "pip", "--quiet", *arguments]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), check=check, cwd=ROOT, env=variables)
    return result.returncode == 0


def create(environment: Path, purpose: str) -> None:
    requirements = ROOT / "tests" / "requirements.txt"
    digest = hashlib.sha256(requirements.read_bytes() + (ROOT / "setup.py").read_bytes())
    stamp = environment / f"provisioned-{digest.hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing torch and the rest into {environment}", flush=True)
    venv.create(environment, with_pip=True, symlinks=True)
    # The tests import a small part of what they install, and Python compiles that when they do.
    install = ("install", "--no-compile") if purpose == "test" else ("install",)
    if not any(pip(environment, *install, *source, check=False) for source in TORCH_SOURCES):
        sys.exit(f"Cannot install torch {TORCH}.")
    if purpose == "demo":
        pip(environment, "install", "--editable", ".")
    else:
        pip(environment, *install, "-r", requirements)
        # Without its dependencies: a second Megatron would merge with the one under test.
        pip(environment, "install", "--no-deps", "--editable", ".")
    stamp.touch()


def add_older_torch_npu(environment: Path) -> None:
    """The tests read these wheels' schemas."""
    folder = environment / "torch-npu"
    for version in OLDER_TORCH_NPU if sys.platform == "linux" else ():
        if not list(folder.glob(f"torch_npu-{version}-*.whl")):
            # They are only read, so any Python's will do, and 3.11 has them all.
            which = ("--no-deps", "--python-version=3.11", f"torch-npu=={version}")
            pip(environment, "download", "--dest", folder, *which)


def add_megatron(environment: Path, release: str) -> None:
    folder = environment / "megatron" / release
    if not folder.exists():
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        unchecked = ("--no-deps", "--ignore-requires-python")
        pip(environment, "install", *unchecked, "--target", partial, f"megatron-core=={release}")
        partial.rename(folder)


def main(purpose: str, folder: str, release: str = "") -> None:
    environment = Path(folder).absolute()
    environment.mkdir(parents=True, exist_ok=True)
    with (environment / "provision.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tox runs environments that share this one in parallel
        create(environment, purpose)
        if release:
            add_megatron(environment, release)
            add_older_torch_npu(environment)


if __name__ == "__main__":
    main(*sys.argv[1:])
