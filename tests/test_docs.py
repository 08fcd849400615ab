"""The manual's tables, links and help texts. `test_tutorial.py` runs its commands."""

import argparse
import re

import pytest

from megatron_npu.cli.main import COMMANDS
from scripts.generate_docs import DOCS, regenerated
from tests.skips import needs_training

pytestmark = pytest.mark.host
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    titles = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.newest
@needs_training
def test_generated_tables_are_current():
    stale = [page.name for page in PAGES if regenerated(page.read_text()) != page.read_text()]
    assert not stale, "run: python -m scripts.generate_docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_to_a_heading_in_it(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), flags=re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_of_a_command_has_a_help_text(command):
    parser = argparse.ArgumentParser()
    COMMANDS[command].add_arguments(parser)
    assert [action.dest for action in parser._actions if not action.help] == []
    assert parser.format_help()
