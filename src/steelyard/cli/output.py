"""Execute an invocation, print its result and set the exit status."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast
lazy import shutil

import click

from steelyard.api.commands import COMMANDS
from steelyard.api.invocation import Invocation
from steelyard.errors import InputError
from steelyard.i18n import _, join_messages, translate
from steelyard.results.result import BaseResult
lazy from steelyard.api.demo import Demo
lazy from steelyard.api.risk_command import format_risk_command
lazy from steelyard.execution.cluster import connect_to_cluster
lazy from steelyard.reporting.terminal import render_paragraph, render_text
lazy from steelyard.results.comparison import Comparison

MAX_TERMINAL_WIDTH = 110
_EXIT_FAILURE = 1  # there is no answer, or a stated check failed


def execute_and_print(invocation: Invocation, values: Mapping[str, Any] | None = None) -> Any:
    """Return the result, unless the command exits with a failure status. `values` are the unparsed arguments."""
    arguments = dict(invocation.arguments)
    if "scheduler" in arguments:
        # The connection stays open until the command ends, since printing can evaluate lazy fields.
        arguments["executor"] = click.get_current_context().with_resource(
            connect_to_cluster(arguments.pop("scheduler"))
        )
    result = replace(invocation, arguments=arguments).call_function()
    if not isinstance(result, BaseResult):
        _print_demo(result)
        return result

    lang = arguments.get("lang")
    # Render first: if a lazy field fails, no file has been written.
    if arguments.get("json"):
        rendered: str | bytes = result.to_json().encode(errors="replace")
    else:
        rendered = result.to_text(lang, _get_terminal_width(), bool(arguments.get("verbose")))
    risk_command = None
    if values is not None and invocation.command is COMMANDS["compare"]:
        comparison = cast("Comparison", result)
        risk_command = format_risk_command(comparison, values, arguments)
        # A page may be shared, so it omits the directories of the files.
        strip_directories = partial(_strip_directories, paths=invocation.input_paths)
        comparison._attach_risk_command(format_risk_command(comparison, values, arguments, strip_directories))
    try:
        skipped_paths = invocation.write_outputs(result)
    except InputError:
        _write_stdout(rendered)  # a failed output file must not discard the result
        raise
    _write_stdout(rendered)
    for path in skipped_paths:
        message = _("{path} was not written, since the question has no answer to show in it.", path=path)
        click.echo(translate(message, result._resolve_language(lang)), err=True)
    if risk_command is not None and not arguments.get("json"):
        message = _("To test the lead against sampling noise: {command}", command=risk_command)
        click.echo(render_paragraph(message, result._resolve_language(lang), None), err=True)
    if not result.answered or result.checks_passed is False:
        sys.exit(_EXIT_FAILURE)
    return result


def _strip_directories(word: str, paths: Iterable[str]) -> str:
    for path in paths:
        word = word.replace(path, os.path.basename(path))
    return word


def _get_terminal_width() -> int | None:
    return min(shutil.get_terminal_size().columns, MAX_TERMINAL_WIDTH) if sys.stdout.isatty() else None


def _write_stdout(content: str | bytes) -> None:
    try:
        click.echo(content)
    except BrokenPipeError:  # the command exits quietly when the reader closes the pipe
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails too
        raise InputError(_("Cannot write the result: {reason}.", reason=error.strerror)) from None


def _print_demo(demo: Demo) -> None:
    lang, width = demo.lang, _get_terminal_width()
    click.echo(render_text(demo.introduction, lang, width))
    for step_number, step in enumerate(demo.steps, 1):
        click.secho("\n" + render_paragraph(join_messages([f"{step_number}.", step.question]), lang, width), bold=True)
        click.secho(f">>> {step.code}", dim=True)
        click.echo(render_paragraph(step.answer, lang, width))
    closing = _("Open {path} in a browser to see the pictures and move the slider.", path=demo.report_path)
    click.echo("\n" + render_paragraph(closing, lang, width))
