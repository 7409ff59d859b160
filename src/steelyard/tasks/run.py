"""Run a task file."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from steelyard.api.commands import COMMANDS
from steelyard.api.invocation import Invocation
from steelyard.errors import InputError, RenderError
from steelyard.i18n import _, translate, use_language
from steelyard.results.result import public_api
from steelyard.tasks.paths import resolve_task_path
from steelyard.tasks.reader import read_task

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


@public_api
def run(path: str | os.PathLike[str], *, lang: str | None = None) -> Any:
    """Run the command in a task file, and write the output files that it names.

    Parameters
    ----------
    path : str or path-like
        The task file, in TOML. Paths inside it are relative to its directory.
    lang : {"en", "zh"}, optional
        The language of the result and of errors. Overrides the task's `lang` key.

    Returns
    -------
    result
        The result of the task's command, such as a `Fit` for ``command = "fit"``.

    Warns
    -----
    RuntimeWarning
        If the charts cannot be rendered. The outputs other than `report` and `plot` are still written.

    Examples
    --------
    >>> import steelyard as sy
    >>> from pathlib import Path
    >>> _ = Path("data.csv").write_text("x,y\\n0,1\\n1,2\\n2,2\\n")
    >>> _ = Path("task.toml").write_text('command = "fit"\\ndata = "data.csv"\\nmodel = "y ~ x"')
    >>> round(sy.run("task.toml").params["x"], 6)
    0.5
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(_("path must be the path of a task file, not {type}.", type=type(path).__name__))
    with open_task(os.fspath(path), {"lang": lang} if lang else {}) as invocation:
        result = invocation.call_function()
        try:
            invocation.write_outputs(result)
        except RenderError as error:  # the outputs without charts are written first
            message = _("The task's report or plot was not written. {problem}", problem=error.text)
            warnings.warn(translate(message), RuntimeWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
        return result


@contextmanager
def open_task(path: str, overrides: Mapping[str, Any]) -> Iterator[Invocation]:
    """Yield a task's invocation. Errors raised in the block name the file, and use the task's language.

    `overrides` replace the task's values. Paths among them are relative to the working directory.
    """
    path = os.path.expanduser(path)
    lang = overrides.get("lang")
    try:
        command_name, values = read_task(path)
        command = COMMANDS[command_name]
        lang = lang or values.get("lang")
        for key in overrides:
            is_supported = command.reads_data if key == "scheduler" else key in command.parameters
            if not is_supported:
                raise InputError(_("{command} has no option --{key}.", command=command_name, key=key))
        with use_language(lang):
            invocation = Invocation.parse_values(command, values, partial(resolve_task_path, os.path.dirname(path)))
            yield invocation.override(overrides, input_paths=[path])
    except InputError as error:
        located_error = InputError(_("In {name}: {problem}", name=path, problem=error.text))
        located_error.lang = error.lang or lang
        raise located_error from None
