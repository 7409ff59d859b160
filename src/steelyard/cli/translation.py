"""Translate help text and click's own messages."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, takewhile

import click

from steelyard.i18n import LANGUAGES, Message, get_language, translate, use_language
lazy from steelyard.reporting.terminal import wrap_text


@contextmanager
def use_requested_language(arguments: Sequence[str]) -> Iterator[None]:
    """Apply --lang before parsing, since click may print help or an error before it reaches that option."""
    option_arguments = takewhile(lambda argument: argument != "--", arguments)
    tokens = [token for argument in option_arguments for token in argument.split("=", 1)]
    requested = [value for flag, value in pairwise(tokens) if flag == "--lang" and value in LANGUAGES]
    with use_language(requested[-1] if requested else None):
        if get_language() != "en":
            # click uses gettext, which reads only compiled catalogues and takes its language from the environment.
            for module in (click.core, click.decorators, click.exceptions, click.formatting, click.parser, click.types):
                vars(module).update(_=_translate_template, ngettext=_translate_plural)
        yield


def _translate_template(template: str) -> str:
    return translate(Message(template))


def _translate_plural(singular: str, plural: str, count: int) -> str:
    return _translate_template(singular if count == 1 else plural)


def translate_command(command: click.Command) -> click.Command:
    """Return a copy of `command` with its help in the current language."""
    command = copy.copy(command)
    command.params = [copy.copy(parameter) for parameter in command.params]
    for parameter in command.params:
        if isinstance(parameter, click.Option) and parameter.help:
            parameter.help = _translate_template(parameter.help)
    if command.help:
        command.help = _translate_template(command.help)
        command.short_help = command.help.partition("\n")[0]
    if command.epilog:
        command.epilog = _translate_template(command.epilog)
    if get_language() != "en":
        command.context_class = _ChineseContext
    return command


class _ChineseHelpFormatter(click.HelpFormatter):
    """Wraps by terminal cells. click wraps at spaces and counts characters, which fails for double-width text."""

    def write_usage(self, prog: str, args: str = "", prefix: str | None = None) -> None:
        super().write_usage(prog, args, prefix or _translate_template("Usage:"))

    def write_heading(self, heading: str) -> None:
        self.write(f"{heading}：\n")

    def write_text(self, text: str) -> None:
        super().write_text(_wrap_paragraphs(text, self.width - self.current_indent))

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2) -> None:
        rows = list(rows)
        term_width = min(col_max, max(len(term) for term, text in rows))
        text_width = self.width - self.current_indent - col_spacing - term_width
        super().write_dl([(term, _wrap_paragraphs(text, text_width)) for term, text in rows], col_max, col_spacing)


class _ChineseContext(click.Context):
    formatter_class = _ChineseHelpFormatter


def _wrap_paragraphs(text: str, width: int) -> str:
    """Wrap each paragraph, and prefix the backspace character that stops click from rewrapping it."""
    return "\n\n".join(
        paragraph if paragraph.startswith("\b") else "\b\n" + wrap_text(paragraph, width)
        for paragraph in text.split("\n\n")
    )
