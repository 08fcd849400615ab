import re

import pytest

from scripts.generate_docs import DOCS, regenerated

pytestmark = pytest.mark.host
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.smoke
def test_generated_tables_are_current():
    stale = [page.name for page in PAGES if regenerated(page.read_text()) != page.read_text()]
    assert not stale, "run: python -m scripts.generate_docs"


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
