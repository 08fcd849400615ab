"""Rewrite the tables in docs/ that derive from the code: `python -m scripts.generate_docs`."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from megatron_npu import exec_adaptation
from megatron_npu.releases import NEWEST, OLDEST, Releases
from megatron_npu.settings.options import OPTIONS

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def options() -> str:
    def flags(option):
        negation = f", `--no-{option.flag[2:]}`" if option.type is bool else ""
        negation = "" if option.name.startswith("no_") else negation
        return f"`{option.flag}`{negation}"

    rows = [(f"`{o.name}`", flags(o), f"`{o.default}`", o.help) for o in OPTIONS.values()]
    return _table(("Option", "Flag", "Default", "Meaning"), rows)


def releases() -> str:
    """A row for each thing that the patches do, whichever release is installed."""
    first, last = (int(version.split(".")[1]) for version in (OLDEST, NEWEST))
    versions = [f"0.{minor}" for minor in range(first, last + 1)]

    def mark(part: str, spans: list[Releases], version: str) -> str:
        exists = part != "legacy" or version in Releases(before="0.18")
        return "x" if exists and any(version in span for span in spans) else ""

    features = collections.defaultdict(list)
    for patch in exec_adaptation().patches:
        reason = re.sub(r" \(megatron\S+ is not installed\)$", "", patch.reason)
        features[patch.target.split(".")[1], reason].append(patch.releases)
    rows = [
        (part, reason, *(mark(part, spans, version) for version in versions))
        for (part, reason), spans in features.items()
    ]
    return _table(("Part", "Why it is patched", *versions), rows)


def mindspeed() -> str:
    exec_adaptation()
    from megatron_npu.settings.mindspeed.declarations import FLAGS, IMPLEMENTED, REFUSED_VALUES

    rows = [(f"`{OPTIONS[name].flag}`", "Implemented", OPTIONS[name].help) for name in IMPLEMENTED]
    for flag in FLAGS:
        status = "Translated" if flag.translate else "Refused" if flag.is_refused else "No effect"
        rows.append((f"`{flag.spelling}`", status, f"{flag.meaning} Here: {flag.here}"))
    for spelling, values in REFUSED_VALUES.items():
        rows += [(f"`{spelling} {value}`", "Refused", advice) for value, advice in values.items()]
    return _table(("Flag", "Status", "Meaning"), rows)


TABLES = {"mindspeed": mindspeed, "options": options, "releases": releases}


def regenerated(page: str) -> str:
    return _BLOCK.sub(lambda match: match[1] + TABLES[match[2]]() + match[3], page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(regenerated(path.read_text()))
