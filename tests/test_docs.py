"""The manual's code runs, its links lead somewhere, and it covers every setting."""

import re

import pytest

from tests.support import ROOT
from tests.support.manual import DOCS, blocks_of, follow, read

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def pages_with(*languages):
    pages = [
        page
        for page in PAGES
        if any(language in languages for language, _ in blocks_of(page))
    ]
    return pytest.mark.parametrize(
        "page", pages, ids=lambda page: str(page.relative_to(ROOT))
    )


@pages_with("python", "console")
def test_the_code_runs(page, tmp_path):
    follow(read(page), tmp_path)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if DOCS in page.parents:
                assert DOCS in target.resolve().parents, f"{path} is not on the site"
            if anchor:
                slugs = [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                    for heading in re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
                ]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"


def test_every_page_is_in_the_navigation():
    listed = re.findall(r": (\S+\.md)$", read(ROOT / "mkdocs.yml"), re.MULTILINE)
    pages = [page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")]
    assert sorted(listed) == sorted(pages)


def test_every_setting_is_documented():
    source = "".join(map(read, (ROOT / "python").rglob("*.py")))
    variables = set(re.findall(r"\bMCP_[A-Z_]*[A-Z]\b", source))
    assert variables - set(re.findall(r"MCP_\w+", read(DOCS / "settings.md"))) == set()
