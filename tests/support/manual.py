"""Reads the pages of the manual, and runs their commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import KEY, ROOT

DOCS = ROOT / "docs"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    """The language and text of each fenced block."""
    return BLOCK.findall(read(page))


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def replay(session, folder):
    """Run each `$ command`. It must print what follows, where `...` is any text."""
    for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        printed = shell(command, folder).stdout
        pattern = ".*".join(map(re.escape, shown.strip().split("...")))
        assert re.fullmatch(pattern, printed.strip(), re.DOTALL), f"{step}\n{printed}"


def follow(text, parent):
    """Follows a page as a reader would, in a new folder.

    A block that starts with `# FILE` goes into that file. Other Python blocks make
    one module, which runs under pytest if it defines tests. Otherwise all are imported.
    """
    folder = parent / "todo"  # the tutorial's project takes its name from this
    folder.mkdir()
    files = {}
    for language, code in BLOCK.findall(text):
        if language == "console":
            replay(code, folder)
        elif (named := re.match(r"# ([\w/]+\.\w+)\n", code)) or language == "python":
            name = named[1] if named else "page.py"
            files[name] = files.get(name, "") + code + "\n\n"
            (folder / name).write_text(files[name], encoding="utf-8")
    modules = [name[:-3].replace("/", ".") for name in files if name.endswith(".py")]
    command = f"python -c 'import {', '.join(modules)}'"
    if "def test_" in files.get("page.py", ""):
        command = "python -m pytest -q page.py"
    if "export MCP_API_KEY" in text:
        command = f"MCP_API_KEY={KEY} {command}"
    done = shell(command, folder)
    assert done.returncode == 0, done.stdout
