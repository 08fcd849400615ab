"""Create an environment with what the demo or the tests need, unless it is there.

    python scripts/provision.py demo FOLDER
    python scripts/provision.py test FOLDER MEGATRON_RELEASE
    python scripts/provision.py hosts FOLDER MEGATRON_RELEASE
    python scripts/provision.py mindspeed FOLDER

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
REQUIREMENTS = ROOT / "tests" / "requirements.txt"
HOSTS_REQUIREMENTS = ROOT / "tests" / "hosts" / "requirements.txt"
HOSTS = ("ms-swift==4.6.0", "mcore-bridge==1.6.5", "verl==0.9.1", "megatron-bridge==0.5.1")
TORCH = "2.13.0"
OLDER_TORCH_NPU = ("2.7.1", "2.9.0")
TEMPLATES = "trl==1.20.0"  # of which the tests read the published chat templates
MUON = "emerging-optimizers==0.3.0"
TORCH_SOURCES = (
    [f"torch=={TORCH}+cpu"],
    [f"torch=={TORCH}+cpu", "--index-url=https://download.pytorch.org/whl/cpu", "--retries=1"],
    [f"torch=={TORCH}"],  # macOS's only build; on Linux a CUDA one, which the emulator refuses
)
# What MindSpeed's users have. conda-forge has this Python, and a CPU build of this torch.
MINDSPEED_STACK = ("python=3.10", "pytorch-cpu=2.7.1", "pip")


def pip(environment: Path, *arguments: object, check: bool = True) -> bool:
    command = [environment / "bin/python", "-m", "pip", "--quiet", *arguments]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), check=check, cwd=ROOT, env=variables)
    return result.returncode == 0


def create_with_torch(environment: Path, *options: str) -> None:
    venv.create(environment, with_pip=True, symlinks=True)
    install = ("install", *options)
    if not any(pip(environment, *install, *source, check=False) for source in TORCH_SOURCES):
        sys.exit(f"Cannot install torch {TORCH}.")


def add_test_tools(environment: Path, *packages: str) -> None:
    # The tests import a small part of what they install, and Python compiles that when they do.
    pip(environment, "install", "--no-compile", "-r", REQUIREMENTS, *packages)
    unchecked = ("--no-deps", "--ignore-requires-python")
    pip(environment, "install", "--no-compile", *unchecked, TEMPLATES, MUON)
    # Without its dependencies: a second Megatron would merge with the one under test.
    pip(environment, "install", "--no-deps", "--editable", ".")


def create_for_demo(environment: Path) -> None:
    create_with_torch(environment)
    pip(environment, "install", "--editable", ".")


def create_for_test(environment: Path) -> None:
    create_with_torch(environment, "--no-compile")
    add_test_tools(environment, f"torch-npu=={TORCH}; sys_platform == 'linux'")


def create_for_hosts(environment: Path) -> None:
    create_with_torch(environment, "--no-compile")
    pip(environment, "install", "--no-compile", "-r", HOSTS_REQUIREMENTS, f"torch-npu=={TORCH}")
    pip(environment, "install", "--no-compile", "--no-deps", "--ignore-requires-python", *HOSTS)
    pip(environment, "install", "--no-deps", "--editable", ".")


def create_for_mindspeed(environment: Path) -> None:
    if shutil.which("micromamba") is None:
        sys.exit("This environment comes from conda-forge. Install micromamba.")
    if not (environment / "conda-meta").is_dir():
        where = ("--prefix", str(environment), "--override-channels", "--channel", "conda-forge")
        subprocess.run(
            ["micromamba", "create", "--yes", "-q", *where, *MINDSPEED_STACK], check=True
        )
    add_test_tools(environment)


CREATORS = {
    "demo": create_for_demo,
    "test": create_for_test,
    "hosts": create_for_hosts,
    "mindspeed": create_for_mindspeed,
}


def create(environment: Path, purpose: str) -> None:
    requirements = HOSTS_REQUIREMENTS if purpose == "hosts" else REQUIREMENTS
    digest = hashlib.sha256(requirements.read_bytes() + (ROOT / "setup.py").read_bytes())
    stamp = environment / f"provisioned-{digest.hexdigest()[:12]}"
    if not stamp.exists():
        print(f"Installing torch and the rest into {environment}", flush=True)
        CREATORS[purpose](environment)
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
    environment.parent.mkdir(parents=True, exist_ok=True)
    with environment.with_name(f"{environment.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tox runs environments that share this one in parallel
        create(environment, purpose)
        if release:
            add_megatron(environment, release)
        if release and purpose == "test":
            add_older_torch_npu(environment)


if __name__ == "__main__":
    main(*sys.argv[1:])
