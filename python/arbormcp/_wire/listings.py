"""The four list methods, and the entries that they give."""

from typing import Any, ClassVar, Literal, NamedTuple

from msgspec import Struct, field


class ToolAnnotations(
    Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"
):
    """Hints by which hosts decide when to ask the user first. They enforce nothing."""

    title: str | None = None
    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None

    READ_ONLY: ClassVar["ToolAnnotations"]
    """It changes nothing."""
    IDEMPOTENT_WRITE: ClassVar["ToolAnnotations"]
    """It adds or updates, and a second call changes nothing more."""
    MUTABLE_WRITE: ClassVar["ToolAnnotations"]
    """It adds or updates, and each call has an effect."""
    DESTRUCTIVE: ClassVar["ToolAnnotations"]
    """It may delete or overwrite."""


def _preset(
    *, read_only: bool = False, destructive: bool = False, idempotent: bool = False
) -> ToolAnnotations:
    return ToolAnnotations(
        read_only_hint=read_only,
        destructive_hint=destructive,
        idempotent_hint=idempotent,
    )


ToolAnnotations.READ_ONLY = _preset(read_only=True, idempotent=True)
ToolAnnotations.IDEMPOTENT_WRITE = _preset(idempotent=True)
ToolAnnotations.MUTABLE_WRITE = _preset()
ToolAnnotations.DESTRUCTIVE = _preset(destructive=True)


class Info(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    name: str
    title: str | None = None
    description: str | None = None
    icons: tuple[dict[str, Any], ...] | None = None
    meta: dict[str, Any] | None = field(default=None, name="_meta")

    @property
    def _key(self) -> str:
        """What a request names it by."""
        return self.name


class ToolInfo(Info, frozen=True, kw_only=True):
    """A tool, as a listing gives it."""

    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    annotations: ToolAnnotations | None = None


class ResourceInfo(Info, frozen=True, kw_only=True):
    """A listed resource, which has `uri`, or a template, which has `uri_template`."""

    uri: str | None = None
    uri_template: str | None = None
    mime_type: str | None = None
    annotations: dict[str, Any] | None = None
    size: int | None = None

    @property
    def _key(self) -> str:
        """What a request names it by."""
        return self.uri or self.uri_template or self.name


class PromptArgument(Struct, frozen=True, omit_defaults=True):
    """One argument of a listed prompt."""

    name: str
    description: str | None = None
    required: bool | None = None


class PromptInfo(Info, frozen=True, kw_only=True):
    """A prompt, as a listing gives it."""

    arguments: tuple[PromptArgument, ...] = ()


class ListMethod(NamedTuple):
    """How the protocol lists one kind of definition."""

    kind: Literal["tool", "prompt", "resource", "template"]
    method: str
    member: str  # Of the result: the array of entries.
    key: str  # Of an entry: what a request names it by.
    capability: str  # Also the NAME in `notifications/NAME/list_changed`.


LISTINGS: dict[str, ListMethod] = {
    listing.kind: listing
    for listing in (
        ListMethod("tool", "tools/list", "tools", "name", "tools"),
        ListMethod("prompt", "prompts/list", "prompts", "name", "prompts"),
        ListMethod("resource", "resources/list", "resources", "uri", "resources"),
        ListMethod(
            "template",
            "resources/templates/list",
            "resourceTemplates",
            "uriTemplate",
            "resources",
        ),
    )
}
"""By kind."""

LIST_CAPABILITIES = tuple(dict.fromkeys(one.capability for one in LISTINGS.values()))
"""The lists whose changes are announced: tools, prompts and resources."""
