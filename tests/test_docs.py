"""The manual's code runs, its links lead somewhere, and it covers every setting."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def code_of(page):
    return re.findall(
        r"^```python\n(.*?)^```",
        page.read_text(encoding="utf-8"),
        re.DOTALL | re.MULTILINE,
    )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page)],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_code_runs(page, tmp_path):
    """As an imported module, and then under pytest if it defines tests."""
    code = "\n\n".join(code_of(page))
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    command = (
        ["-m", "pytest", "-q", "page.py"]
        if "def test_" in code
        else ["-c", "import page"]
    )
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(
                    r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE
                )
                slugs = [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                    for heading in headings
                ]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"


def test_every_setting_is_documented():
    source = "".join(
        path.read_text(encoding="utf-8") for path in (ROOT / "python").rglob("*.py")
    )
    variables = set(re.findall(r"\bMCP_[A-Z_]*[A-Z]\b", source))
    assert (
        variables
        - set(
            re.findall(
                r"MCP_\w+", (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
            )
        )
        == set()
    )
