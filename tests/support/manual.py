"""Reads the pages of the manual, and runs their commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

DOCS = ROOT / "docs"


def read(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    """The language and text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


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
