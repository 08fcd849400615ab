"""Which Megatron is installed, and which releases a patch is for."""

import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from megatron_npu.errors import SetupError
from megatron_npu.log import notice

OLDEST, NEWEST = "0.12", "0.21"
_REMEDY = f"Install a release from {OLDEST} to {NEWEST}, or put such a checkout on PYTHONPATH."


def _series(version: str) -> tuple[int, int]:
    parsed = Version(version)
    return parsed.major, parsed.minor


@dataclass(frozen=True)
class Releases:
    """Megatron's minor releases from `since` up to, but not including, `before`."""

    since: str | None = None
    before: str | None = None

    def __contains__(self, version: str) -> bool:
        series = _series(version)
        too_old = self.since is not None and series < _series(self.since)
        too_new = self.before is not None and series >= _series(self.before)
        return not (too_old or too_new)


ALL = Releases()


def is_known(version: str) -> bool:
    return _series(OLDEST) <= _series(version) <= _series(NEWEST)


def find_megatron() -> tuple[str, Path]:
    """Return the version and folder of megatron.core, without running its imports."""
    spec = importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core")
    if spec is None or spec.origin is None:
        raise SetupError(f"megatron.core is not installed. {_REMEDY}")
    folder = Path(spec.origin).parent
    package_info = folder / "package_info.py"
    if not package_info.is_file():
        raise SetupError(f"The Megatron in {folder} states no version. {_REMEDY}")
    # Newer releases append the commit of whatever repository they lie in.
    return runpy.run_path(str(package_info))["__version__"].partition("+")[0], folder


def check_megatron(version: str, folder: Path) -> None:
    if version not in Releases(since=OLDEST):
        raise SetupError(f"Megatron {version} in {folder} is too old. {_REMEDY}")
    if not is_known(version):
        notice(f"Megatron {version} is newer than {NEWEST}, the newest we test; trying anyway.")
