"""The manual's code runs, its links lead somewhere, and it covers every setting."""

import re

import pytest

from tests.support import KEY, ROOT
from tests.support.manual import DOCS, blocks_of, read, shell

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


def replay(session, folder):
    """Run each `$ command`. It must print what follows, where `...` is any text."""
    for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        printed = shell(command, folder).stdout
        pattern = ".*".join(map(re.escape, shown.strip().split("...")))
        assert re.fullmatch(pattern, printed.strip(), re.DOTALL), f"{step}\n{printed}"


@pages_with("python", "console")
def test_the_code_runs(page, tmp_path):
    """Follows the page as a reader would.

    A block that starts with `# FILE` goes into that file. Other Python blocks make
    one module, which runs under pytest if it defines tests. Otherwise all are imported.
    """
    folder = tmp_path / "todo"  # the tutorial's project takes its name from this
    folder.mkdir()
    files = {}
    for language, text in blocks_of(page):
        if language == "console":
            replay(text, folder)
        elif (named := re.match(r"# ([\w/]+\.\w+)\n", text)) or language == "python":
            name = named[1] if named else "page.py"
            files[name] = files.get(name, "") + text + "\n\n"
            (folder / name).write_text(files[name], encoding="utf-8")
    modules = [name[:-3].replace("/", ".") for name in files if name.endswith(".py")]
    command = f"python -c 'import {', '.join(modules)}'"
    if "def test_" in files.get("page.py", ""):
        command = "python -m pytest -q page.py"
    if "export MCP_API_KEY" in read(page):
        command = f"MCP_API_KEY={KEY} {command}"
    done = shell(command, folder)
    assert done.returncode == 0, done.stdout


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
