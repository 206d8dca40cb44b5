import re

import pytest

from tests import reference
from tests.helpers import ROOT


def test_the_reference_is_that_of_the_source():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "run: python -m tests.reference"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"docs/{page.name}" in (ROOT / "README.md").read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                file,
                anchor,
            )
