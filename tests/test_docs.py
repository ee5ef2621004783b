"""The manual: its reference, its links, and the code that it quotes."""

import functools
import re

import pytest

import jaxops
from tests.support import ROOT
from tools import api_page

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def read(path):
    return path.read_text(encoding="utf-8")


def test_the_api_page_is_current_and_whole():
    page = read(api_page.PAGE)
    assert page == api_page.page(), "run `make api`"
    assert all(re.search(f"^###? jaxops.{name}$", page, re.MULTILINE) for name in jaxops.__all__)


@pytest.mark.parametrize("module", ["explain", "diagnose", "optim", "testing", "checkpoint_policies", "eqx"])
def test_names_resolve_as_the_api_page_writes_them(module):
    names = re.findall(rf"^### jaxops\.({module}\.\w+)$", read(api_page.PAGE), re.MULTILINE)
    assert names
    for name in names:
        assert functools.reduce(getattr, name.split("."), jaxops).__name__ == name.partition(".")[2]


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", read(path))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_code_that_the_contributors_page_quotes_is_current():
    page = read(ROOT / "docs/contributing/adding-an-op.md")
    quotes = re.findall(r"From `(\S+)`:\n\n```python\n(.*?)```", page, re.DOTALL)
    assert len(quotes) == page.count("```python")
    assert [path for path, code in quotes if code not in read(ROOT / path)] == []
