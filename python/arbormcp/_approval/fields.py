"""The fields of an elicitation's form, as HTML controls and back as JSON values."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from arbormcp._pages.layout import Html, fill, join
from arbormcp._pages.messages import Parameters
from arbormcp._schema.forms import choice_labels, spelt
from arbormcp._wire.messages import Json, Schema

# A text that may be longer than this gets a box of several lines.
ONE_LINE = 200

_INPUT_TYPES = {"date": "date", "email": "email", "uri": "url"}
_LIMITS = {
    "minLength": "minlength",
    "maxLength": "maxlength",
    "minimum": "min",
    "maximum": "max",
}
_YES_OR_NO = {"true": "Yes", "false": "No"}


class Field:
    """One property of a `requestedSchema`. `id` is unique within the page."""

    def __init__(self, id: str, name: str, schema: Schema, is_required: bool) -> None:
        self.name = name
        self._id = id
        self._schema = schema
        self._type = schema["type"]
        self._is_required = is_required
        # An empty control then says "none" or "no", and is not a missing answer.
        self._has_value = is_required or schema.get("default") is not None
        self._choices = _choices(schema.get("items", schema))
        if self._type == "boolean" and not self._has_value:
            self._choices = _YES_OR_NO  # A checkbox cannot be left unanswered.

    def html(self, sent: Parameters | None) -> Html:
        """The control with its label. It holds what was `sent`, or else the default."""
        texts = self._default_texts() if sent is None else sent.all(self.name)
        title = str(self._schema.get("title") or self.name)
        if not self._is_required and self._type not in ("boolean", "array"):
            title += " (optional)"
        hint = Html()
        if description := self._schema.get("description"):
            template = '<p class="text" id="{id}-hint">{text}</p>'
            hint = fill(template, id=self._id, text=str(description))
        if self._type == "array":
            boxes = (
                self._checkbox(value, label, texts, Html(' class="choice"'))
                for value, label in self._choices.items()
            )
            template = "<fieldset><legend>{title}</legend>{hint}{boxes}</fieldset>"
            return fill(template, title=title, hint=hint, boxes=join(boxes))
        if self._type == "boolean" and not self._choices:
            return join([self._checkbox("true", title, texts, Html()), hint])
        label = fill('<label for="{id}">{title}</label>', id=self._id, title=title)
        return join([label, hint, self._control(texts[0] if texts else "")])

    def value(self, sent: Parameters) -> Any:
        """None leaves it out. What does not fit stays text, for the form to refuse."""
        if self._type == "array":
            ticked = sent.all(self.name)
            return ticked if ticked or self._has_value else None
        text = sent.get(self.name)
        if self._type == "boolean":
            return text == "true" if text or self._has_value else None
        if self._type != "string":
            return _number(text) if text.strip() else None
        is_free_text = not self._choices and "format" not in self._schema
        was_cleared = is_free_text and self._schema.get("default")
        return text.replace("\r\n", "\n") if text or was_cleared else None

    def _default_texts(self) -> list[str]:
        default = self._schema.get("default")
        if default is None:
            return []
        return [spelt(one) for one in (default if type(default) is list else [default])]

    def _checkbox(self, value: str, label: str, texts: list[str], style: Html) -> Html:
        return fill(
            '<label{style}><input type="checkbox" name="{name}" value="{value}"'
            "{checked}>{label}</label>",
            style=style,
            name=self.name,
            value=value,
            checked=" checked" if value in texts else "",
            label=label,
        )

    def _control(self, text: str) -> Html:
        attributes = join(
            fill(' {name}="{value}"', name=name, value=value)
            for name, value in self._attributes()
        )
        if self._choices:
            blank = {} if self._schema.get("default") is not None else {"": ""}
            options = join(
                fill(
                    '<option value="{value}"{selected}>{label}</option>',
                    value=value,
                    selected=" selected" if value == text else "",
                    label=label,
                )
                for value, label in (blank | self._choices).items()
            )
            template = "<select{attributes}>{options}</select>"
            return fill(template, attributes=attributes, options=options)
        template = '<input{attributes} value="{text}">'
        longest = self._schema.get("maxLength")
        if "\n" in text or (isinstance(longest, int) and longest > ONE_LINE):
            # Browsers drop a line break that follows the tag, so one is put there.
            template = '<textarea{attributes} rows="5">\n{text}</textarea>'
        return fill(template, attributes=attributes, text=text)

    def _attributes(self) -> Iterator[tuple[str, str]]:
        schema = self._schema
        yield from (("id", self._id), ("name", self.name))
        if self._is_required:
            yield "required", ""
        if schema.get("description"):
            yield "aria-describedby", f"{self._id}-hint"
        if self._choices:
            return
        if self._type != "string":
            yield "type", "number"
            yield "step", "1" if self._type == "integer" else "any"
        elif schema.get("format") == "date-time":  # The browser's control has no zone.
            yield "placeholder", "2027-01-31T09:00:00+01:00"
        else:
            yield "type", _INPUT_TYPES.get(str(schema.get("format")), "text")
        for keyword, attribute in _LIMITS.items():
            if keyword in schema:
                yield attribute, spelt(schema[keyword])


def fields_of(form: Schema) -> list[Field]:
    required = form.get("required", ())
    return [
        Field(f"field-{number}", name, schema, name in required)
        for number, (name, schema) in enumerate(form["properties"].items())
    ]


def content_of(fields: list[Field], sent: Parameters) -> Json:
    """The `content` of the answer."""
    values = {field.name: field.value(sent) for field in fields}
    return {name: value for name, value in values.items() if value is not None}


def _choices(schema: Schema) -> dict[str, str]:
    labels = choice_labels(schema)
    labels |= zip(labels.copy(), schema.get("enumNames", ()), strict=False)
    return {value: str(label or value) for value, label in labels.items()}


def _number(text: str) -> float | str:
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return text
