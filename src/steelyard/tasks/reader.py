"""Read a task file, and validate its keys against the parameters of its command."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steelyard.api.commands import COMMANDS, Command
from steelyard.api.parameters import CommandParameter
from steelyard.errors import InputError, suggest_choices
from steelyard.i18n import _, format_list
from steelyard.validation import check_choice, format_value

TASK_FORMAT = 1
_MAX_TASK_BYTES = 1 << 20
# The levels of TOML tables that a syntax accepts.
_MAX_TABLE_DEPTH = {"mapping": 1, "numeric_mapping": 1, "prediction": 1, "candidates": 2, "costs": 2, "target": 2}


def read_task(path: str) -> tuple[str, dict[str, Any]]:
    """Return the command's name and its values by key, including those of the [objective] table."""
    content = _read_toml(path)
    task_format = content.pop("format", TASK_FORMAT)
    if task_format != TASK_FORMAT:
        raise InputError(
            _(
                "This task has format {found}, and this version reads format {known}. Upgrade steelyard.",
                found=format_value(task_format),
                known=TASK_FORMAT,
            )
        )
    if "command" not in content:
        raise InputError(
            _(
                'Name the command first, as in command = "fit". The choices are: {names}.',
                names=format_list(COMMANDS, 20),
            )
        )
    command_name = content.pop("command")
    check_choice("command", command_name, COMMANDS)

    objective = content.pop("objective", {})
    if not isinstance(objective, dict):
        raise InputError(_('objective is a table: write [objective], and below it keys such as loss = "absolute".'))
    for key in objective:
        if key in content:
            raise InputError(_("{key} is given both above [objective] and in it. Keep one.", key=key))
    return command_name, _validate_keys(COMMANDS[command_name], content | objective)


def _read_toml(path: str) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            encoded = file.read(_MAX_TASK_BYTES + 1)
    except OSError as error:
        raise InputError(_("Cannot read {path}: {reason}.", path=path, reason=error.strerror)) from None
    if len(encoded) > _MAX_TASK_BYTES:
        raise InputError(_("The file is larger than the limit of {limit} MB for a task.", limit=_MAX_TASK_BYTES >> 20))
    try:
        return tomllib.loads(encoded.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(_("The file is not text in UTF-8. Save it in that encoding.")) from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            _(
                "The file is not valid TOML: {reason}. Put text in straight quotes, and Windows paths in single ones.",
                reason=str(error)[:200],
            )
        ) from None


def _validate_keys(command: Command, content: Mapping[str, Any]) -> dict[str, Any]:
    # A task file from someone else must not choose where the data is sent.
    if "scheduler" in content:
        raise InputError(_("A task does not name a cluster. Give it as steelyard run --scheduler ADDRESS."))
    values = {}
    for key, value in content.items():
        if key not in command.parameters:
            hint = suggest_choices(key, command.parameters)
            raise InputError(_("There is no key {key} for this command. {hint}", key=key, hint=hint))
        parameter = command.parameters[key]
        is_empty = value in ([], {}) and (parameter.multiple or parameter.required)
        if not is_empty or parameter.option.keeps_empty:
            values[key] = _validate_value(parameter, value)
    for key, parameter in command.parameters.items():
        if parameter.required and key not in values:
            raise InputError(_("The key {key} is missing. Add it above any [table].", key=key))
    return values


def _validate_value(parameter: CommandParameter, value: Any) -> Any:
    """Return `value` in the form that `ValueParser` takes."""
    key = parameter.name
    if parameter.value_type is bool:
        if not isinstance(value, bool):
            raise InputError(_("{key} takes true or false, without quotes.", key=key))
        return value
    if isinstance(value, dict):
        return _convert_to_text(key, value, _MAX_TABLE_DEPTH.get(parameter.option.syntax, 0))
    if parameter.multiple:
        return [_convert_to_text(key, item) for item in (value if isinstance(value, list) else [value])]

    text = _convert_to_text(key, value)
    if parameter.option.choices:
        check_choice(key, text, parameter.option.choices)
    try:
        return parameter.value_type(text)
    except ValueError:
        expected = _("an integer") if parameter.value_type is int else _("a number")
        raise InputError(
            _("{key} takes {expected}, not {value}.", key=key, expected=expected, value=format_value(value))
        ) from None


def _convert_to_text(key: str, value: Any, table_depth: int = 0) -> Any:
    """Convert a string or number to a string, within at most `table_depth` levels of tables."""
    if isinstance(value, dict) and table_depth > 0:
        return {
            _convert_to_text(key, name): _convert_to_text(key, item, table_depth - 1) for name, item in value.items()
        }
    if isinstance(value, bool) or not isinstance(value, str | int | float) or "\0" in str(value):
        raise InputError(_("{key} takes text or a number here, not {value}.", key=key, value=format_value(value)))
    return str(value)
