"""The examples in the README and docs/ run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from support.manual import RUN_ELSEWHERE, run_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELSEWHERE = {page: found[1] for page in PAGES if (found := RUN_ELSEWHERE.search(page.read_text()))}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page not in ELSEWHERE],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, example_folder):
    run_page(page)


def test_a_page_that_needs_another_environment_is_run_there():
    for page, folder in ELSEWHERE.items():
        assert any(f'run_page("{page.name}")' in test.read_text() for test in (ROOT / folder).glob("*.py"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
