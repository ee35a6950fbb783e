"""`call` takes arguments from files, and saves a result in one."""

import pytest

from tests.support.commands import arbormcp, complaint, output, write

SERVER = """
    import time
    from pathlib import Path
    from arbormcp import Server, ToolError
    from arbormcp.content import Image

    server = Server("files")

    @server.tool
    def echo(text: str = "", data: bytes = b"", numbers: tuple[int, ...] = ()) -> str:
        Path("ran").touch()
        return ascii([text, data, list(numbers)])

    @server.tool
    def charts(count: int):
        if count < 0:
            raise ToolError("No charts.")
        images = [Image(bytes([255, n]), "image/png") for n in range(count)]
        return images or "Zo\\u00eb has none."

    @server.tool(task=True)
    def export() -> str:
        time.sleep(0.3)
        return "All of it."
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "call", write(tmp_path / "files.py", SERVER)


def test_a_file_is_text_json_or_bytes_as_the_schema_says(call, tmp_path):
    (tmp_path / "a note").write_text("Zoë", "utf-16")
    (tmp_path / "raw").write_bytes(b"\xff\x00")
    (tmp_path / "list").write_text("[1, 2]\r\n", "utf-8-sig")
    printed = output(*call, "echo", "text=@a note", "data=@raw", "numbers=@list")
    assert printed.strip() == ascii(["Zoë", b"\xff\x00", [1, 2]])
    assert "'@ada'" in output(*call, "echo", "text=@@ada")


def test_nothing_runs_if_a_file_cannot_be_read_or_written(call, tmp_path):
    (tmp_path / "raw").write_bytes(b"\x89PNG\xff\xfe")
    assert "write @@" in complaint(*call, "echo", "text=@ada", status=2)
    assert "text=@raw" in complaint(*call, "echo", "text=@raw", status=2)
    assert "--output" in complaint(*call, "echo", "--output", "no/such", status=2)
    assert not (tmp_path / "ran").exists()


def test_a_result_is_saved_whole(call, tmp_path):
    saved = tmp_path / "out.png"
    assert output(*call, "charts", "count=0", "--output", saved) == ""
    assert saved.read_bytes() == "Zoë has none.".encode()
    assert "out-2.png" in output(*call, "charts", "count=2", "--output", saved)
    assert (tmp_path / "out-2.png").read_bytes() == b"\xff\x01"
    assert arbormcp(*call, "charts", "count=-1", "--output", saved).returncode == 1
    assert saved.read_bytes() == b"\xff\x00"


def test_so_is_that_of_a_call_that_is_handed_over(call, tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_TASK_WAIT", "0.05")
    assert output(*call, "export", "--output", "out.txt") == ""
    assert (tmp_path / "out.txt").read_text() == "All of it."
