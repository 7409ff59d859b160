"""User-facing messages, which keep their templates so that they can be translated when they are displayed."""

import locale
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Self
lazy from pathlib import Path

lazy from babel.messages.pofile import read_po

LANGUAGES = ("en", "zh")
_LOCALE_VARIABLES = ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG")
_language_override: ContextVar[str | None] = ContextVar("language", default=None)
# A space, with the placeholder or character on each side of it.
_SPACE_PATTERN = re.compile(r"(\{\w+\}|\S) (?=(\{\w+\}|\S))")
_UNSPACED_PAIR_PATTERN = "[\u4e00-\u9fff]{2}|[。？！）].|.（"  # slow to compile, so that waits for its first use
_KEYWORD_TEMPLATE = "{keyword}"
_KEYWORD_PATTERN = re.compile(r"\w+(\([^()]*\))?")


class Message(str):
    """An English string that keeps its template and values for translation."""

    template: str
    values: Mapping[str, Any]

    def __new__(cls, template: str, values: Mapping[str, Any] | None = None) -> Self:
        message = super().__new__(cls, _format_template(template, values))
        message.template, message.values = template, values or {}
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, (self.template, self.values)


def _format_template(template: str, values: Mapping[str, Any] | None) -> str:
    return template.format_map(values) if values else template


def _(template: str, /, **values: Any) -> Message:
    """Mark a literal template for the catalogue, and format it. Values that are messages are also translated."""
    return Message(template, values)


def join_messages(parts: Iterable[str], separator: str = " ") -> Message:
    """Join messages, keeping each one translatable."""
    values = {f"p{index}": part for index, part in enumerate(parts)}
    return Message(separator.join(f"{{{key}}}" for key in values), values)


def gloss_keyword(keyword: str) -> Message:
    """Return a keyword such as `local` or `quantile(0.9)`, to which a translation adds its meaning."""
    return Message(_KEYWORD_TEMPLATE, {"keyword": keyword})


def format_list(items: Iterable[Any], limit: int = 8) -> str:
    """Join the first `limit` items with commas, followed by an ellipsis if there are more."""
    names = [item if isinstance(item, Message) else str(item) for item in items]
    if len(names) > limit:
        names[limit:] = ["…"]
    return join_messages(names, ", ") if any(isinstance(name, Message) for name in names) else ", ".join(names)


def get_language() -> str:
    """Return the language set by `use_language`, or else the language of the locale."""
    if override := _language_override.get():
        return override
    locale_name = next(filter(None, map(os.environ.get, _LOCALE_VARIABLES)), None)
    if locale_name is None:  # Windows sets none of the variables.
        locale_name = locale.setlocale(locale.LC_CTYPE)
    return "zh" if locale_name.lower().startswith(("zh", "chinese")) else "en"


@contextmanager
def use_language(lang: str | None) -> Iterator[None]:
    """Set the language for the body. None keeps the current language."""
    with _language_override.set(lang or _language_override.get()):
        yield


def translate(text: str, lang: str | None = None) -> str:
    """Translate a message. A plain string comes from the user, and is returned unchanged."""
    lang = lang or get_language()
    if lang == "en" or not isinstance(text, Message):
        return str(text)
    if text.template == _KEYWORD_TEMPLATE:
        gloss = load_catalogue(lang).get(f"keyword:{text.partition('(')[0]}")
        return f"{gloss}（{text}）" if gloss and _KEYWORD_PATTERN.fullmatch(text) else str(text)
    translated_values = {
        key: translate(value, lang) for key, value in text.values.items() if isinstance(value, Message)
    }
    template = load_catalogue(lang).get(text.template) or text.template
    if translated_values:
        template = _remove_chinese_spaces(template, translated_values)
    return _format_template(template, {**text.values, **translated_values})


def _remove_chinese_spaces(template: str, translated_values: Mapping[str, str]) -> str:
    """Remove the spaces around placeholders that hold Chinese text. Numbers and names keep their spaces."""

    def replace_space(match: re.Match[str]) -> str:
        before, after = (translated_values.get(token[1:-1], token) for token in match.groups())
        return match[1] if re.fullmatch(_UNSPACED_PAIR_PATTERN, before[-1:] + after[:1]) else match[0]

    return _SPACE_PATTERN.sub(replace_space, template.replace("}; {", "}；{"))


@cache
def load_catalogue(lang: str) -> dict[str, str]:
    """Return the translation of each English template."""
    translations = {}
    for path in sorted((Path(__file__).parent / "locales" / lang).glob("*.po")):
        with path.open("rb") as file:
            translations.update({str(message.id): str(message.string) for message in read_po(file)})
    return translations
