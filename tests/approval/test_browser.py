"""Where other users can read a command line and are not refused, none has the address.

The system is a pretence, and its program a script that notes what it is given.
"""

import os
import sys
from types import SimpleNamespace

import pytest

from arbormcp._pages.browser import find_browsers, open_in_browser

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.path.exists("/mnt/c"), reason="would open a window"
)

URL = "http://127.0.0.1:9/secret?a=1&b=%20"
HOSTILE = "\"'\\`\n\u2019"  # A sign-in's address comes from another server.


@pytest.mark.parametrize(
    ("platform", "program", "script"),
    [
        ("darwin", "osascript", 'open location "{}"\n'),
        ("linux", "powershell.exe", "Start-Process '{}'\n"),
    ],
)
def test_the_address_goes_to_stdin(monkeypatch, tmp_path, platform, program, script):
    given, read = tmp_path / "given", tmp_path / "read"
    for name in program, "xdg-open":
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho "$@" > {given}; export -p >> {given}; /bin/cat > {read}\n'
        )
        (tmp_path / name).chmod(0o755)
    release = "5.15.167.4-microsoft-standard-WSL2" if platform == "linux" else "24.1.0"
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(os, "uname", lambda: SimpleNamespace(release=release))
        patch.setattr(os, "environ", {"PATH": str(tmp_path), "DISPLAY": ":0"})
        browsers = find_browsers()
    assert open_in_browser(browsers, URL + HOSTILE)
    assert URL not in given.read_text()
    assert read.read_text() == script.format(URL + "%22%27%5C%60%0A%E2%80%99")
