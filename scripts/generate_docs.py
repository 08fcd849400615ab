"""Rewrite the tables in docs/ that derive from the code: `python -m scripts.generate_docs`.

Run it on the newest supported Megatron, since that decides which features combine.
"""

import configparser
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml
from packaging.version import Version

from megatron_npu import exec_adaptation
from megatron_npu.diagnostics.doctor.installation import ASCEND_RELEASES, OLDEST_WHEEL
from megatron_npu.settings import unsupported
from megatron_npu.settings.options import OPTIONS
from scripts import provision
from scripts.feature_pairs import FEATURES, accepted_pairs

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def options() -> str:
    rows = []
    for option in OPTIONS.values():
        flags = [option.flag]
        if option.type is bool and not option.name.startswith("no_"):
            flags.append(f"--no-{option.flag[2:]}")
        rows.append((f"`{option.name}`", _code(flags), f"`{option.default}`", option.help))
    return _table(("Option", "Flag", "Default", "Meaning"), rows)


def mindspeed() -> str:
    exec_adaptation()
    from megatron_npu.settings.mindspeed.declarations import FLAGS, IMPLEMENTED
    from megatron_npu.settings.mindspeed.refused import REFUSED_VALUES

    rows = [(f"`{OPTIONS[name].flag}`", "Implemented", OPTIONS[name].help) for name in IMPLEMENTED]
    for row, flags in itertools.groupby(FLAGS, lambda x: (x.status, f"{x.meaning} {x.here}")):
        rows.append((_code([flag.spelling for flag in flags]), *row))
    for spelling, values in REFUSED_VALUES.items():
        rows += [(f"`{spelling} {value}`", "Refused", advice) for value, advice in values.items()]
    return _table(("Flag", "Status here", "Meaning"), rows)


def ascend() -> str:
    rows = []
    for (release, cann), wheels in ASCEND_RELEASES.items():
        checked = [wheel for wheel in wheels if wheel in provision.OLDER_TORCH_NPU]
        if provision.TORCH in wheels:
            status = "Supported. The tests run on this wheel, on the emulator"
        elif checked:
            status = f"Supported. The tests check our calls against the schemas of {checked[0]}"
        elif all(Version(wheel) < OLDEST_WHEEL for wheel in wheels):
            status = "Too old"
        else:
            status = "Supported, but not tested"
        rows.append((cann or "Not stated by Ascend", release, ", ".join(wheels), status))
    return _table(("CANN", "Ascend's release", "`torch-npu` wheels", "Status here"), rows)


def tested() -> str:
    """A row for each stack that tox.ini and the GitHub workflow run."""
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    variables = tox["testenv"]["set_env"]
    newest, *older = re.findall(r"RELEASE = (\S+)", variables)
    python, torch, both = "3.11", provision.TORCH, "CPU, emulator"
    rows = [
        (python, torch, newest, both, "`make test`, and the whole suite in the GitHub workflow"),
        (
            python,
            torch,
            ", ".join(older),
            both,
            "The whole suite in the GitHub workflow. `make test` checks that every patch "
            f"applies, and on {older[0]} also parity and resuming",
        ),
    ]
    workflow = yaml.safe_load((ROOT / ".github/workflows/test.yml").read_text())
    for job in workflow["jobs"]["checkouts"]["strategy"]["matrix"]["include"]:
        kind, backend = job["environment"].split("-")
        stack = python, torch
        if kind == "mindspeed":
            stack = tuple(package.partition("=")[2] for package in provision.MINDSPEED_STACK[:2])
        checkout = f"A checkout of {job['tag'].removeprefix('core_v')}"
        tests = "The legacy models' tests" if kind == "legacy" else "The whole suite"
        device = "CPU" if backend == "cpu" else "Emulator"
        rows.append((*stack, checkout, device, f"{tests} in the GitHub workflow"))
    return _table(("Python", "torch", "Megatron", "Device", "Where it is tested"), rows)


def combinations() -> str:
    accepted = accepted_pairs()
    names, rows = list(FEATURES), []
    for number, name in enumerate(names, 1):
        marks = ["yes" if (other, name) in accepted else "**no**" for other in names[: number - 1]]
        blanks = [""] * (len(names) - number)
        rows.append((f"{number}. {name}", *marks, *blanks))
    return _table(("", *map(str, range(1, len(names)))), rows)


def refused() -> str:
    rows = [
        (_code(names), f"{advice[0].upper()}{advice[1:]}")
        for advice, names in unsupported.MUST_BE_OFF.items()
    ]
    limited = [(f"`{name}`", _code(values)) for name, values in unsupported.MUST_BE_AMONG.items()]
    return (
        _table(("Settings", "Why, and what to do"), rows)
        + "\nThese settings can have only some of their values:\n\n"
        + _table(("Setting", "Accepted values"), limited)
        + "\nThese only affect speed, and are turned off with a notice: "
        + f"{_code(tuple(unsupported.IDLE))}.\n"
    )


TABLES = {
    table.__name__: table for table in (ascend, combinations, mindspeed, options, refused, tested)
}


def regenerated(page: str) -> str:
    return _BLOCK.sub(lambda match: match[1] + TABLES[match[2]]() + match[3], page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(regenerated(path.read_text()))
