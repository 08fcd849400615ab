"""Refuse the versions of a host that are known not to work together, and name those that do."""

import importlib.metadata
import sys
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from megatron_npu import releases
from megatron_npu.errors import SetupError
from megatron_npu.log import notice

_MEGATRON = "megatron-core"


class _Host(NamedTuple):
    """A host, or its bridge: the library that builds Megatron's models from Hugging Face's."""

    distribution: str
    tested: str  # its own version
    working: str  # a whole set of versions that work
    # For some of its versions, what those need of other distributions.
    needs: dict[str, dict[str, str]]


_SWIFT = "ms-swift==4.6.0 mcore-bridge==1.6.5 megatron-core==0.18.2"
_VERL = "verl==0.9.1 megatron-bridge==0.5.1 megatron-core==0.18.2 transformers==5.10.4"
# By the name under which each is imported.
HOSTS = {
    "swift": _Host(
        "ms-swift",
        "4.6.0",
        _SWIFT,
        {"<4.7": {_MEGATRON: "<0.20"}, ">=4.6,<4.7": {"mcore-bridge": ">=1.5,<1.8"}},
    ),
    "mcore_bridge": _Host("mcore-bridge", "1.6.5", _SWIFT, {">=1.6": {_MEGATRON: ">=0.16"}}),
    "verl": _Host("verl", "0.9.1", _VERL, {">=0.9,<0.10": {"transformers": "<5.11"}}),
    "megatron.bridge": _Host(
        "megatron-bridge",
        "0.5.1",
        _VERL,
        {">=0.5,<0.6": {_MEGATRON: ">=0.18"}, ">=0.8": {"transformers": ">=5.21"}},
    ),
    "mbridge": _Host("mbridge", "", _VERL, {"<=0.15.1": {_MEGATRON: "<0.17"}}),
}


def check_loaded_hosts() -> None:
    """Check the hosts that this process is importing."""
    for name in HOSTS.keys() & sys.modules.keys():
        check(name)


def check(name: str) -> None:
    """Check one of `HOSTS`. One that runs from a checkout has no version to check."""
    host = HOSTS[name]
    if (own := _version_of(host.distribution)) is None:
        return
    for its_versions, needs in host.needs.items():
        for other, allowed in needs.items():
            found = _version_of(other)
            if _is_in(own, its_versions) and not (found and _is_in(found, allowed)):
                raise SetupError(
                    f"{host.distribution} {own} needs {other}{allowed}, and finds {found}. These "
                    f"versions work together: pip install --no-deps {host.working}"
                )
    if own != host.tested:
        notice(f"{host.distribution} {own} is untested here. These versions work: {host.working}")


def _is_in(version: str, allowed: str) -> bool:
    return SpecifierSet(allowed).contains(version, prereleases=True)


def _version_of(distribution: str) -> str | None:
    if distribution == _MEGATRON:  # which may be a checkout
        return releases.find_megatron()[0]
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
