"""Loading a saved result."""

import json
import os
import re
from fractions import Fraction
from numbers import Real
from typing import Any, Unpack
lazy from pathlib import Path

lazy import msgspec

from steelyard.errors import InputError
from steelyard.i18n import Message, _
from steelyard.options import DataOptions
from steelyard.results.record import Record
from steelyard.results.registry import find_result_class
from steelyard.results.result import FORMAT_VERSION, BaseResult, ObjectiveResult, public_api
from steelyard.square_root import ExactValue, compute_exact_root
from steelyard.validation import format_value

MAX_FILE_BYTES = 256 << 20
_MAX_INTEGER_DIGITS = 300  # every such integer converts to a float
# Nested templates that repeat their placeholders would otherwise expand exponentially.
_MAX_MESSAGE_LENGTH = 1 << 20
_MAX_PLACEHOLDER_REPEATS = 4
# What decoding, validating or describing a malformed file can raise.
MALFORMED_FILE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    StopIteration,
)


@public_api
def load(path: str | os.PathLike[str], data: Any = None, *, weights: Any = None, **options: Unpack[DataOptions]) -> Any:
    """Load a saved result. Loading executes no code from the file.

    Parameters
    ----------
    path : str or path-like
        A JSON file written by `save`, `--save` or `--json`.
    data : table or path, optional
        The data of a fit, score or comparison, which its ledger and some of its figures need. The digest of the
        records must match the saved one.
    weights : array-like, optional
        The weights, if they were an array. Arrays are not saved.
    **options
        The options shared by all calls that read data, such as `sheet` and `lang`.

    Returns
    -------
    result
        An instance of the class that was saved.

    Examples
    --------
    >>> import tempfile
    >>> import steelyard as sy
    >>> data = {"y": [1, 2], "p": [1, 4]}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     sy.score(data, "y", "p").save(f"{directory}/score.json")
    ...     result = sy.load(f"{directory}/score.json", data)
    >>> result.value, result.ledger.height
    (2.0, 2)
    """
    result = _read_result(path)
    if data is not None and isinstance(result, ObjectiveResult):
        result = result._attach_data(data, result.data._restore_options(options), weights)
    return result._add_input_paths(os.fspath(path))


def _read_result(path: str | os.PathLike[str]) -> BaseResult:
    try:
        file = Path(path).expanduser()
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(_("it is larger than the limit of {limit} MB", limit=MAX_FILE_BYTES >> 20))
        return decode_result(json.loads(file.read_bytes(), parse_int=_parse_integer))
    except OSError as error:
        raise InputError(_("Cannot read {path}: {reason}.", path=str(path), reason=error.strerror)) from None
    except InputError:
        raise
    except MALFORMED_FILE_ERRORS as error:
        reason = error.args[0] if error.args and isinstance(error.args[0], Message) else str(error)[:200]
        raise InputError(
            _(
                "{path} is not a saved result ({reason}). Give a file written by --save or --json.",
                path=str(path),
                reason=reason,
            )
        ) from None


def _parse_integer(digits: str) -> int:
    if len(digits) > _MAX_INTEGER_DIGITS:
        raise ValueError(_("a number is beyond the range of floating point"))
    return int(digits)


def decode_result(content: Any) -> BaseResult:
    """Rebuild and validate a result from the output of `to_dict`."""
    result_class = None
    if isinstance(content, dict) and "format" in content and "kind" in content:
        result_class = find_result_class(content["kind"])
    if result_class is None:
        raise ValueError(_("the keys format and kind are missing or not recognised"))
    if content["format"] != FORMAT_VERSION:
        raise InputError(
            _(
                "This result has format {found}, and this version reads format {known}. Upgrade steelyard.",
                found=str(content["format"])[:20],
                known=FORMAT_VERSION,
            )
        )
    messages = {str(message): message for message in map(_decode_message, content.get("wording", []))}
    fields = _restore_messages(content, messages)
    result: BaseResult = msgspec.convert(fields, result_class, strict=False, dec_hook=_decode_fraction)
    if not _is_consistent(result):
        raise ValueError(_("its fields are inconsistent"))
    result._describe()  # raises now on any inconsistency that would make printing fail later
    return result


def _is_consistent(value: Any) -> bool:
    """Check every result in `value`, nested ones first."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return all(_is_consistent(item) for item in value if isinstance(item, Record))
    if not isinstance(value, Record):
        return True
    if isinstance(value, ObjectiveResult) and not value.objective.denominator > 0:
        return False
    if not all(_is_consistent(getattr(value, name)) for name in value._get_field_names()):
        return False
    return not isinstance(value, BaseResult) or value._is_consistent()


def _decode_message(encoded: Any) -> str:
    if isinstance(encoded, str):
        return encoded
    # Only bare names are allowed: `str.format` would also follow attributes and honour field widths.
    placeholders = re.findall(r"\{(.*?)\}", encoded["template"], re.DOTALL)
    is_repetitive = len(placeholders) > _MAX_PLACEHOLDER_REPEATS * len(set(placeholders))
    if is_repetitive or not all(map(str.isidentifier, placeholders)):
        raise ValueError(_("the key wording has an invalid template"))
    message = Message(encoded["template"], {key: _decode_message(item) for key, item in encoded["values"].items()})
    if len(message) > _MAX_MESSAGE_LENGTH:
        raise ValueError(_("the key wording has an invalid template"))
    return message


def _restore_messages(value: Any, messages: dict[str, str]) -> Any:
    """Replace each string that is the English text of a message with the translatable message."""
    if isinstance(value, dict):
        return {key: _restore_messages(item, messages) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_messages(item, messages) for item in value]
    return messages.get(value, value) if isinstance(value, str) else value


def _decode_fraction(expected_type: type, value: Any) -> ExactValue:
    if expected_type is Real and (root := re.fullmatch(r"√\((\d+(/\d+)?)\)", value)):
        return compute_exact_root(Fraction(root[1]))
    if expected_type not in (Fraction, Real) or not re.fullmatch(r"-?\d+(/\d+)?", value):
        raise ValueError(_("expected a fraction, got {value}", value=format_value(value)))
    return Fraction(value)


def load_if_path(result_or_path: BaseResult | str | os.PathLike[str]) -> BaseResult:
    """Return the result that is saved at a path, or the argument itself if it is not a path."""
    return load(result_or_path) if isinstance(result_or_path, str | os.PathLike) else result_or_path
