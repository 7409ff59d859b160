"""The `steelyard` entry point."""

import atexit
import gc
import io
import os
import sys
import unicodedata
from functools import partial
from typing import Any

import click

from steelyard import __version__
from steelyard.cli.signals import exit_on_signals
from steelyard.cli.translation import translate_command, use_requested_language
from steelyard.errors import InputError
from steelyard.i18n import LANGUAGES, _, translate
from steelyard.options import LANGUAGE_OPTION
lazy from steelyard.cli.commands import COMMAND_NAMES, build_command
lazy from steelyard.execution.dataset import is_single_command
lazy from steelyard.reporting.terminal import escape_control_characters

_EXIT_INPUT_ERROR = 2
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE, as in the shell


class _LazyGroup(click.Group):
    """Builds a command only when it is requested, since that imports the command's function."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return translate_command(build_command(cmd_name)) if cmd_name in COMMAND_NAMES else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which means that there is no answer
            for stream in (sys.stdout, sys.stderr):  # otherwise the flush at exit fails too
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            sys.exit(_EXIT_BROKEN_PIPE)


@click.group(
    cls=_LazyGroup,
    help=_("State the objective; get the optimum with a proof, and see what would change it."),
    epilog=_(
        'Shell completion: eval "$(_STEELYARD_COMPLETE=bash_source steelyard)"; likewise zsh_source, fish_source.'
    ),
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": partial(unicodedata.normalize, "NFKC"),  # accepts full-width choices
    },
)
@click.version_option(__version__)
@click.option("--lang", type=click.Choice(LANGUAGES), help=LANGUAGE_OPTION.help)
@click.pass_context
def steelyard(context: click.Context, lang: str | None) -> None:
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    if lang:
        context.default_map = {name: {"lang": lang} for name in COMMAND_NAMES}


def main() -> None:
    gc.disable()  # until the command is imported: imports allocate many objects, and no garbage
    atexit.register(gc.freeze)  # Garbage collection at interpreter shutdown takes a tenth of a short command's time.
    # A pipe on Chinese Windows uses GBK, which cannot encode characters such as ².
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    is_single_command.set(True)
    with use_requested_language(sys.argv[1:]):
        try:
            with exit_on_signals():
                translate_command(steelyard)(prog_name="steelyard")
        except InputError as error:
            click.echo(
                escape_control_characters(translate(_("Error: {problem}", problem=error.text), error.lang)), err=True
            )
            sys.exit(_EXIT_INPUT_ERROR)
