"""Rewrite the tables in docs/ that derive from the code: `python -m scripts.generate_docs`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from megatron_npu.options import OPTIONS

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def options() -> str:
    def flags(option):
        negation = f", `--no-{option.flag[2:]}`" if option.type is bool else ""
        return f"`{option.flag}`{negation}"

    rows = [(f"`{o.name}`", flags(o), f"`{o.default}`", o.help) for o in OPTIONS.values()]
    return _table(("Option", "Flag", "Default", "Meaning"), rows)


TABLES = {"options": options}


def regenerated(page: str) -> str:
    return _BLOCK.sub(lambda match: match[1] + TABLES[match[2]]() + match[3], page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(regenerated(path.read_text()))
