"""The servers and keys of one config file, as they stand on a server.

`describe` reads all that the file refers to. `MountedFile.prepare` compares that with
what is mounted, and builds what differs. It changes nothing, so a reload can still be
given up; `reloading.py` carries it out.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import to_builtins
from msgspec.structs import asdict, replace

from arbormcp._config.config_file import read_config
from arbormcp._config.description import (
    API,
    Address,
    CallerText,
    Command,
    Config,
    ServerEntry,
)
from arbormcp._config.layout import REMOTE_OPTIONS, ToolTable
from arbormcp._log.redaction import hold_secrets, redact, release_secrets, touch_secrets
from arbormcp._support.importing import attribute, import_source, split_reference
from arbormcp._support.retry import Backoff
from arbormcp._wire.errors import Error, StartupError
from arbormcp._wire.messages import present

from .caller_texts import CallerTexts
from .launch import Launcher
from .mounting import HasNode, add_mount, make_mount

if TYPE_CHECKING:
    from arbormcp._auth.keys import APIKey
    from arbormcp._client.remote import Remote

# How long an API that is not `required` can hold up the start or a reload.
DOCUMENT_PATIENCE = 10.0


@contextmanager
def naming_key(path: Path, key: str) -> Iterator[None]:
    """Turns a mistake into a `StartupError` that begins with the file and the key."""
    try:
        yield
    except (Error, TypeError, ValueError) as error:
        raise StartupError(f"{path}: {key}: {error}") from None


def describe(path: Path) -> Config:
    """The file, with its contracts and documents. Blocks, and raises `StartupError`."""
    config = read_config(path)
    servers = dict(config.servers)
    for namespace, entry in servers.items():
        if entry.contract is not None:
            from arbormcp._contract.file import read_contract

            with naming_key(path, f"{entry.key}.contract"):
                if not os.path.exists(entry.contract):
                    raise Error(
                        f"There is no {entry.contract}. "
                        "Write it with `arbormcp check SERVER --save FILE`."
                    )
                approved = read_contract(Path(entry.contract))
            servers[namespace] = replace(entry, approved=approved)
    return with_documents(path, replace(config, servers=servers))


def lacks_document(entry: ServerEntry) -> bool:
    """Whether it is an API whose document has yet to be read."""
    api = entry.target
    return isinstance(api, API) and not _is_application(api) and entry.document is None


def with_documents(path: Path, config: Config) -> Config:
    """With those that it lacks. A URL that gives none costs only its own entry."""
    lacking = {name: one for name, one in config.servers.items() if lacks_document(one)}
    if not lacking:
        return config
    from arbormcp._openapi.loading import is_url, require_openapi_extra

    # Now, since an API that is down would hide the lack until it came up.
    with naming_key(path, f"{next(iter(lacking.values())).key}.openapi"):
        require_openapi_extra()
    threads = ThreadPoolExecutor(len(lacking), "arbormcp document")
    reads = {name: threads.submit(_read_document, one) for name, one in lacking.items()}
    threads.shutdown(wait=False)
    wait(reads.values(), DOCUMENT_PATIENCE)
    servers, unfilled = dict(config.servers), list(config.unfilled)
    for name, entry in lacking.items():
        assert isinstance(entry.target, API)
        is_optional = is_url(entry.target.source) and not entry.required
        try:
            with naming_key(path, f"{entry.key}.openapi"):
                if is_optional and not reads[name].done():
                    raise Error(f"It has not arrived within {DOCUMENT_PATIENCE:g} s.")
                servers[name] = replace(entry, document=reads[name].result())
        except StartupError as error:
            if not is_optional:
                raise
            reason = str(error).removeprefix(f"{path}: ")
            unfilled.append(f"{reason} Check the URL, and that its server is up.")
    return replace(config, servers=servers, unfilled=unfilled)


def _is_application(api: API) -> bool:
    return "://" not in api.source and bool(split_reference(api.source)[1])


def _read_document(entry: ServerEntry) -> Any:
    from arbormcp._openapi.loading import is_url, open_source

    api = entry.target
    assert isinstance(api, API)
    source: str | Path = api.source
    if not is_url(source):
        source = Path(api.folder, os.path.expanduser(source))
    headers = {name: text for name, text in api.headers.items() if type(text) is str}
    return open_source(source, api.options["base_url"], headers)


class Mountable(HasNode, Protocol):
    """A `Server`, whose own module imports this one."""

    _launcher: Launcher

    @property
    def from_openapi(self) -> Callable[..., object]: ...


class _Mounted(NamedTuple):
    entry: ServerEntry
    child: Any  # A `Remote`, or the `Server` of an API.
    mount: Any


class Change(NamedTuple):
    """What a file will stand for, if its reload succeeds."""

    config: Config
    mounted: dict[str, _Mounted]
    keys: "dict[tuple[object, ...], APIKey]"  # By all that they were made of.


class MountedFile:
    """Mounts the description on a `Server`. Raises `StartupError`."""

    def __init__(self, server: Mountable, path: Path, config: Config) -> None:
        self.server = server
        self.path = Path(os.path.abspath(path))
        self.now = Change(Config(name=config.name), {}, {})
        self._texts = CallerTexts(lambda: self.now.config.keys)
        self._secrets = hold_secrets(())
        change = self.prepare(config)
        for one in change.mounted.values():
            with naming_key(self.path, one.entry.key):
                add_mount(server, one.mount)
        self.commit(change)

    def prepare(self, config: Config) -> Change:
        """Blocks, and raises `StartupError`."""
        # A failure may quote one, before `commit` holds it.
        touch_secrets(config.secrets - self.now.config.secrets)
        servers, mounted = dict(config.servers), {}
        for namespace, entry in config.servers.items():
            old = self.now.mounted.get(namespace)
            if lacks_document(entry):
                if old is None:
                    continue
                if _source(old.entry) != _source(entry):
                    raise StartupError(
                        f"{self.path}: {entry.key}.openapi: The new URL gives no "
                        "document. Check it, and that its server is up."
                    )
                # An API that is down must not lose its tools to a reload.
                entry = servers[namespace] = replace(entry, document=old.entry.document)
            if old is not None and old.entry == entry:
                mounted[namespace] = old
                continue
            with naming_key(self.path, entry.key):
                mounted[namespace] = self._mounted(namespace, entry, old)
        return Change(replace(config, servers=servers), mounted, self._keys(config))

    def commit(self, change: Change) -> None:
        """Once its mounts and keys are in effect."""
        held, self._secrets = self._secrets, hold_secrets(change.config.secrets)
        # A child that drains may yet print one.
        touch_secrets(set(held) - set(self._secrets))
        release_secrets(held)
        node, old = self.server._node, self.now.config.servers
        others = {
            name: why for name, why in node.unmountable.items() if name not in old
        }
        node.unmountable = others | dict(_left_out(change))
        self.now = change

    def _keys(self, config: Config) -> "dict[tuple[object, ...], APIKey]":
        """One for each secret. One that stays keeps its principal, and its streams."""
        if not config.keys:
            return {}
        from arbormcp._auth.keys import APIKey

        return {
            (name, secret, key.scopes): self.now.keys.get((name, secret, key.scopes))
            or APIKey(name, secret, scopes=key.scopes)
            for name, key in config.keys.items()
            for secret in key.secrets
        }

    def _mounted(
        self, namespace: str, entry: ServerEntry, old: _Mounted | None
    ) -> _Mounted:
        if old is not None and _connection(old.entry) == _connection(entry):
            child = old.child  # Only the policy differs, so its children stay.
        elif isinstance(entry.target, API):
            child = self._api(entry, entry.target)
        else:
            child = self._remote(entry, entry.target)
        options: dict[str, Any] = {
            "scopes": entry.scopes,
            "tools": {name: self._options(one) for name, one in entry.tools.items()},
            "prompts": entry.prompts,
            "resources": entry.resources,
        }
        if not isinstance(entry.target, API):
            options.update(
                include=entry.include,
                exclude=entry.exclude,
                contract=entry.contract,
                approved=entry.approved,
                permits=entry.rules.permits,
                confirms=entry.rules.confirms,
            )
        return _Mounted(entry, child, make_mount(child, namespace, **options))

    def _options(self, table: ToolTable) -> dict[str, Any]:
        options = present(**asdict(table))
        if table.annotations is not None:
            options["annotations"] = to_builtins(table.annotations)
        if table.arguments is not None:
            options["arguments"] = {
                name: self._texts.argument(one) if isinstance(one, CallerText) else one
                for name, one in table.arguments.items()
            }
        return options

    def _remote(self, entry: ServerEntry, target: Command | Address) -> "Remote":
        from arbormcp._client.remote import Remote

        options = present(**{name: getattr(entry, name) for name in REMOTE_OPTIONS})
        if entry.restart is not None:
            options["restart"] = Backoff(**asdict(entry.restart))
        if isinstance(target, Address):
            return Remote(target.url, **self._credentials(entry, target), **options)
        return Remote(
            [self._texts.value(word, "argument") for word in target.words],
            env={name: self._texts.value(text) for name, text in target.env.items()},
            cwd=self._texts.value(target.cwd),
            **options,
        )

    def _credentials(self, entry: ServerEntry, address: Address) -> dict[str, Any]:
        """The `headers=` and `auth=` of a `Remote`."""
        headers = self._texts.headers(address.headers)
        if address.headers_helper is not None:
            from arbormcp._client.http.headers_helper import HeadersHelper

            command, workspace = address.headers_helper
            env = {
                "CLAUDE_PROJECT_DIR": workspace,
                "CLAUDE_CODE_MCP_SERVER_NAME": entry.key.removeprefix("servers."),
                "CLAUDE_CODE_MCP_SERVER_URL": address.url,
            }
            return {"auth": HeadersHelper(command, workspace, env, headers)}
        if address.sign_in is None:
            return {"headers": headers}
        if address.sign_in.of_caller:
            from arbormcp._accounts.credentials import CallerLogin

            return {
                "headers": headers,
                "auth": CallerLogin(**address.sign_in.arguments),
            }
        from arbormcp._client.oauth.browser import BrowserLogin

        return {"headers": headers, "auth": BrowserLogin(**address.sign_in.arguments)}

    def _api(self, entry: ServerEntry, api: API) -> object:
        source = entry.document
        if _is_application(api):
            module, name = split_reference(api.source)
            source = attribute(import_source(module, Path(api.folder)), module, name)
        return self.server.from_openapi(
            source,
            include=entry.include or (),
            exclude=entry.exclude,
            headers=self._texts.headers(api.headers),
            credentials={
                scheme: self._texts.value(text, "header")
                for scheme, text in api.credentials.items()
            },
            **api.options,
        )


def _left_out(change: Change) -> Iterator[tuple[str, str]]:
    """Each API that has given no document so far, and why."""
    for namespace, entry in change.config.servers.items():
        for reason in change.config.unfilled if namespace not in change.mounted else ():
            if reason.startswith(key := f"{entry.key}.openapi: "):
                yield namespace, str(redact(reason.removeprefix(key)))


def _source(entry: ServerEntry) -> str | None:
    return entry.target.source if isinstance(entry.target, API) else None


def _connection(entry: ServerEntry) -> list[object]:
    """All that its child is made of, as opposed to the mount's policy."""
    if isinstance(entry.target, API):
        return [entry.target, entry.document, entry.include, entry.exclude]
    return [entry.target, *(getattr(entry, name) for name in REMOTE_OPTIONS)]
