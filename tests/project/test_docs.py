"""The examples in docstrings and in the manual run."""

import doctest
import re
from pathlib import Path

import pytest

import portalazy
import portalazy.numpy
import portalazy.torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("module", [portalazy, portalazy.numpy, portalazy.torch])
def test_public_names_have_examples_that_run(module):
    for name in module.__all__:
        public = getattr(module, name)
        if callable(public):
            runner = doctest.DocTestRunner()
            for example in doctest.DocTestFinder().find(public, name, globs=dict(vars(module))):
                runner.run(example)
            assert runner.tries > 0, name
            assert runner.failures == 0, name


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


# torch/test_distributed.py runs that page's, on several ranks.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets_of(page) and page.name != "distributed.md"], ids=lambda page: page.name
)
def test_snippets_run(page):
    exec("\n".join(snippets_of(page)), {})


def test_the_architecture_page_shows_what_each_stage_prints():
    """If this fails, copy the new output into the page, and check the sentences that describe it."""
    page = ROOT / "docs" / "architecture.md"
    # With the fences blanked, an output ends at its block's end, and failures have the page's line numbers.
    text = re.sub(r"^```.*", "", page.read_text(), flags=re.MULTILINE)
    failed, tried = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0))
    assert tried > 0
    assert failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path


def test_the_files_that_pages_name_exist():
    folders = ("portalazy", "backends", "templates", "conformance", "tests", "tools", "examples", "benchmarks")
    files = [f"/{path.relative_to(ROOT).as_posix()}" for folder in folders for path in (ROOT / folder).rglob("*.*")]
    for page in PAGES:
        for name in re.findall(r"`([\w/]+\.(?:py|mako))`", prose_of(page)):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name}: {name}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]
