"""Install what the demo or the tests need into the running virtual environment.

    python scripts/provision.py demo
    python scripts/provision.py test MEGATRON_RELEASE

A requirements file cannot say "the CPU build of torch, from whichever index has it", nor install
a Megatron that declares a newer Python than it needs.
"""

import fcntl
import hashlib
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

ROOT, ENVIRONMENT = Path(__file__).parents[1], Path(sys.prefix)
TORCH = "2.13.0"
TORCH_SOURCES = (
    [f"torch=={TORCH}+cpu"],
    [
        f"torch=={TORCH}+cpu",
        "--index-url",
        "https://download.pytorch.org/whl/cpu",
        "--retries",
        "1",
    ],
    [f"torch=={TORCH}"],  # macOS's only build; on Linux a CUDA one, which the emulator refuses
)


def pip_install(*arguments: object, check: bool = True) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", *map(str, arguments)]
    return subprocess.run(command, check=check, cwd=ROOT).returncode == 0


def install_torch() -> None:
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    if installed.get("torch", "").startswith(TORCH):
        return
    if not any(pip_install(*source, check=False) for source in TORCH_SOURCES):
        sys.exit(f"Cannot install torch {TORCH}.")


def install_test_tools() -> None:
    requirements = ROOT / "tests" / "requirements.txt"
    digest = hashlib.sha256(requirements.read_bytes() + (ROOT / "setup.py").read_bytes())
    stamp = ENVIRONMENT / f"provisioned-{digest.hexdigest()[:12]}"
    if not stamp.exists():
        pip_install("-r", requirements)
        # Without its dependencies: a second Megatron would merge with the one under test.
        pip_install("--no-deps", "--editable", ".")
        stamp.touch()


def install_megatron(release: str) -> None:
    folder = ENVIRONMENT / "megatron" / release
    if not folder.exists():
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        unchecked = ("--no-deps", "--ignore-requires-python")
        pip_install(*unchecked, "--target", partial, f"megatron-core=={release}")
        partial.rename(folder)


def main(purpose: str, release: str = "") -> None:
    with (ENVIRONMENT / "provision.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tox runs environments that share this one in parallel
        install_torch()
        if purpose == "demo":
            pip_install("--editable", ".")
        else:
            install_test_tools()
            install_megatron(release)


if __name__ == "__main__":
    main(*sys.argv[1:])
