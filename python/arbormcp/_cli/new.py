"""`arbormcp new`: write a small project that runs and passes its own test."""

import json
import keyword
import os
import re
import shutil
import sys
from argparse import Namespace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from string import Template
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import tomli_w

import arbormcp
from arbormcp._log.hidden_characters import escape_hidden
from arbormcp._support.text import for_shell, plain_name
from arbormcp._wire.errors import Error

from .options import UsageError

MAX_NAME_LENGTH = 40  # hosts limit a server's name and its tools' names together
_OTHER_FILES = ("build", "dist", "test_server")

_FILES = {
    "$package/__init__.py": "",
    "$package/server.py": '''\
"""The $name MCP server."""

from arbormcp import Server, ToolError

server = Server("$name", "0.1.0")


@server.tool(annotations={"readOnlyHint": True})
def greet(name: str) -> str:
    """Greet someone.

    Args:
        name: Who to greet.
    """
    if not name.strip():
        raise ToolError("The name is empty. Ask the user for theirs.")
    return f"Hello, {name}!"


if __name__ == "__main__":
    server.run()
''',
    "test_server.py": """\
import pytest
from arbormcp.testing import Client

from $package.server import server

pytestmark = pytest.mark.anyio


async def test_greet():
    async with Client(server) as client:
        result = await client.call_tool("greet", {"name": "Ada"})
    assert result.text == "Hello, Ada!"


async def test_an_empty_name_is_an_error():
    async with Client(server) as client:
        result = await client.call_tool("greet", {"name": " "})
    assert result.is_error
""",
    "README.md": """\
# $name

An MCP server, built with arbormcp.

```sh
python3 -m venv .venv && . .venv/bin/activate
pip install -e '.[test]'

pytest
arbormcp call $package/server.py greet name=Ada
arbormcp config $package/server.py  # the entry for a desktop or editor host
```

To hand it on, build a wheel, which installs the command `$command`, or an image:

```sh
pip wheel --no-deps -w dist .
docker build$build_context -t $name .
docker run -e MCP_API_KEY -p 8080:8080 --stop-timeout 30 $name
```
""",
    "Dockerfile": """\
# The first stage has git and Rust, with which pip builds arbormcp.
FROM python:3.13 AS build
COPY --from=rust:1 /usr/local/rustup /usr/local/rustup
COPY --from=rust:1 /usr/local/cargo /usr/local/cargo
ENV RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$$PATH
COPY . /project
RUN ${mount}python -m venv /app && /app/bin/pip install /project

FROM python:3.13-slim
COPY --from=build /app /app
USER nobody
ENV MCP_TRANSPORT=http MCP_HTTP_HOST=0.0.0.0
EXPOSE 8080
CMD ["/app/bin/$command"]
""",
    ".dockerignore": ".*\n**/__pycache__\nbuild\ndist\n",
    ".gitignore": ".venv/\n__pycache__/\n*.egg-info/\nbuild/\ndist/\n",
}


def main(options: Namespace) -> int:
    """Write the project into a new or empty folder. Nothing is ever overwritten."""
    typed = options.name.strip()
    if not typed or not typed.isprintable():
        raise UsageError("Give the project a name, as in `arbormcp new shop`.")
    folder = Path(os.path.expanduser(typed))
    name = _project_name(Path(os.path.abspath(folder)).name)
    source = _source(options.source)
    command = _distribution_name(name)
    package = _package_name(command)
    values = {"name": name, "command": command, "package": package}
    values |= _docker_values(source)
    files = {
        Template(file).substitute(values): Template(text).substitute(values)
        for file, text in _FILES.items()
    }
    files["pyproject.toml"] = _pyproject(command, package, source)
    try:
        _write(folder, files)
    except OSError as error:
        raise Error(f"Cannot write {error.filename}: {error.strerror}.") from None
    if folder.samefile("."):
        print(f"Wrote the project {name} here. Try it:\n")
    else:
        print(escape_hidden(f"Wrote the project {name} to {folder}. Try it:\n"))
        print(escape_hidden("  " + for_shell("cd", str(folder))))
    print(f"  arbormcp call {package}/server.py greet name=Ada")
    return 0


def _project_name(folder_name: str) -> str:
    """A name that both hosts and pip take: `My Shop` gives `my-shop`."""
    words = re.findall(r"[a-z0-9]+", plain_name(folder_name).lower())
    return "-".join(words)[:MAX_NAME_LENGTH].rstrip("-") or "server"


def _distribution_name(name: str) -> str:
    """Also that of the command, so it must hide no dependency and no program."""
    is_dependency = any(metadata.distributions(name=name)) or name == "pytest"
    if is_dependency or shutil.which(name):
        return f"{name}-server"
    return name


def _package_name(name: str) -> str:
    """A name that can be imported, though the project's is `json`, `class` or `2fa`."""
    package = name.replace("-", "_")
    is_taken = package in sys.stdlib_module_names or package in _OTHER_FILES
    if is_taken or keyword.iskeyword(package) or not package.isidentifier():
        return f"mcp_{package}"
    # The second look is exact, and slow: it goes through every installed file.
    if find_spec(package) and package in metadata.packages_distributions():
        return f"mcp_{package}"
    return package


def _docker_values(source: str) -> dict[str, str]:
    """A source on this machine is lent to the build, at the path that it has here."""
    url = urlsplit(source.removeprefix("git+"))
    if url.scheme != "file":
        return {"build_context": "", "mount": ""}
    path = url.path
    if source.startswith("git+"):
        path, _, _ = path.partition("@")
    # They differ on Windows, where /C:/src in the image is C:\src.
    folder, in_image = Path(url2pathname(path)), PurePosixPath(unquote(path))
    if folder.is_file():
        folder, in_image = folder.parent, in_image.parent
    target = json.dumps(str(in_image), ensure_ascii=False)
    return {
        "build_context": " " + for_shell("--build-context", f"arbormcp={folder}"),
        "mount": f"--mount=from=arbormcp,target={target},rw \\\n    ",
    }


def _pyproject(name: str, package: str, source: str) -> str:
    # The pip that comes with Python 3.11 refuses a git URL that has no host.
    source = re.sub(r"^git\+file:///", "git+file://localhost/", source)
    project = {
        "name": name,
        "version": "0.1.0",
        "requires-python": ">=3.11",
        "dependencies": [f"arbormcp @ {source}"],
        "optional-dependencies": {"test": ["pytest"]},
        "scripts": {name: f"{package}.server:server.run"},
    }
    build = {"requires": ["setuptools>=68"], "build-backend": "setuptools.build_meta"}
    tool = {"setuptools": {"packages": {"find": {"include": [f"{package}*"]}}}}
    return tomli_w.dumps({"project": project, "build-system": build, "tool": tool})


def _source(given: str | None) -> str:
    """The URL that pip installs arbormcp from. It is in no package index."""
    if given is None:
        return _installed_from()
    given = given.strip()
    if "://" not in given:
        path = Path(given).expanduser()
        if not (given and os.path.exists(path)):
            raise UsageError("--source takes an existing path, or a git URL.")
        return path.resolve().as_uri()
    is_archive = urlsplit(given).path.endswith((".whl", ".tar.gz", ".zip"))
    if given.startswith(("git+", "file:")) or is_archive:
        return _without_credentials(given)
    return _without_credentials(f"git+{given}")


def _installed_from() -> str:
    """Installers record a path or URL in `direct_url.json` (PEP 610)."""
    for distribution in metadata.distributions(name="arbormcp"):
        record = distribution.read_text("direct_url.json")
        if record is None:
            continue
        origin = json.loads(record)
        url = _without_credentials(origin["url"])
        if "vcs_info" in origin:
            url = f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
        if origin.get("subdirectory"):
            url += f"#subdirectory={origin['subdirectory']}"
        return url
    checkout = Path(arbormcp.__file__).resolve().parents[2]
    if (checkout / "Cargo.toml").is_file():
        return checkout.as_uri()
    raise Error(
        "There is no record of where arbormcp was installed from. "
        "Give its path or git URL with --source."
    )


def _without_credentials(url: str) -> str:
    """Over HTTP a user name is often a token, and the file will be committed."""
    return re.sub(r"^((?:\w+\+)?https?://)[^/]*@", r"\1", url)


def _write(folder: Path, files: dict[str, str]) -> None:
    """A folder may already hold hidden things, such as `.git` and `.venv`."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise Error(f"{folder} already exists. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    present = os.listdir(folder)
    if any(not name.startswith(".") for name in present):
        raise Error(f"{folder} already exists and is not empty. Choose another name.")
    for name, text in files.items():
        if name not in present:
            (folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
