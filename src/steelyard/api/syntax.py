"""Convert the values of a command line or task file to Python arguments, with one parser for each `Syntax`.

A value is a string, a list of strings (an option that is repeated), or a TOML table. The keys of a table are never
parsed, so they may contain any separator.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steelyard.api.parameters import CommandParameter
from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.validation import format_value
lazy from steelyard.expressions.constraints import evaluate_number
lazy from steelyard.expressions.name_resolution import find_name
lazy from steelyard.expressions.parser import parse_expression
lazy from steelyard.results.saved import load
lazy from steelyard.scoring.candidates import FILE_SUFFIXES, NamedCandidate

_COMMA = "[,，]"
_COMMA_OR_SPACE = r"[,，\s]"
_MAX_INTEGER_DIGITS = 19

_ASSIGNMENT = re.compile(r"(.*?)[=＝](.*)", re.DOTALL)  # k=0.5
_LABELLED_VALUE = re.compile(r"(.*)[:：](.*)", re.DOTALL)  # north: 0.7
_LABELLED_LIST = re.compile(r"(.*?)[:：](.*)", re.DOTALL)  # wait: A=1, B=2
# cat: p_cat, dog: p_dog
_CLASS_PROBABILITIES = re.compile(r"[^:：,，`\"']+[:：][^:：,，]+([,，][^:：,，]+[:：][^:：,，]+)+")
_NAMED_CANDIDATE = re.compile(r"\s*([^=＝<>!`\"'()]+?)\s*[=＝](?![=＝])\s*(.+)", re.DOTALL)  # C = x/2, but not x == 1
_FILE_AND_COLUMN = re.compile(r"(.+\.(?:csv|tsv|txt|parquet|jsonl|ndjson|xlsx?|ods|gz)):(.+)", re.IGNORECASE)


def split_list(texts: Iterable[str], separator: str = _COMMA) -> list[str]:
    """Split each text at the pattern `separator`, and return the stripped, non-empty items."""
    items = (item.strip() for text in texts for item in re.split(separator, text))
    return [item for item in items if item]


def parse_mapping(
    items: Iterable[str] | Mapping[str, Any], flag: str, pattern: re.Pattern[str] = _ASSIGNMENT
) -> dict[str, Any]:
    """Parse NAME=VALUE items. A table is already a mapping. `flag` names the option in errors."""
    if isinstance(items, Mapping):
        return dict(items)
    mapping = {}
    for item in items:
        match = pattern.fullmatch(item)
        name, value = (match[1].strip(), match[2].strip()) if match else ("", "")
        if not name or not value or name in mapping:
            raise InputError(_("{option} takes NAME=VALUE, once for each name, not {item}.", option=flag, item=item))
        mapping[name] = value
    return mapping


def is_saved_result(text: str) -> bool:
    return text.lower().endswith(".json")


def is_candidate_file(text: str) -> bool:
    """Return whether `text` is a file path. Quotes or backticks make it an expression."""
    return text.lower().endswith(FILE_SUFFIXES) and not re.search('["`]', text)


@dataclass
class ValueParser:
    """Parses the values of one command, and records the file paths among them."""

    resolve_path: Callable[[str], str]
    has_model: bool = False  # a candidate may be a list of parameter values
    model_outcome: str | None = None  # if set, "OUTCOME = ..." is a model to fit and not a named candidate
    paths: dict[str, list[str]] = field(default_factory=dict)  # by parameter name

    def parse_value(self, parameter: CommandParameter, value: Any) -> Any:
        flag = parameter.flags[0]

        def resolve(path: str) -> str:
            resolved = self.resolve_path(path)
            self.paths.setdefault(parameter.name, []).append(resolved)
            return resolved

        match parameter.option.syntax:
            case "scalar" | "repeated":
                return value
            case "path":
                return resolve(value)
            case "list":
                return split_list(value) or ([] if parameter.option.keeps_empty else None)
            case "interval":
                return [unicodedata.normalize("NFKC", item) for item in split_list(value, _COMMA_OR_SPACE)] or None
            case "integers":
                return [_parse_integer(item, flag) for item in split_list(value, _COMMA_OR_SPACE)] or None
            case "mapping":
                return parse_mapping(value, flag)
            case "numeric_mapping":
                return _parse_numeric_mapping(value, flag)
            case "costs":
                return _parse_costs(value, flag)
            case "target":
                return _parse_target(value, flag, resolve)
            case "prediction":
                return _parse_prediction(value, resolve)
            case "candidates" if isinstance(value, Mapping):
                return [NamedCandidate(name, self._parse_candidate(item, resolve)) for name, item in value.items()]
            case "candidates":
                return [self._parse_named_candidate(text, resolve) for text in value]

    def _parse_named_candidate(self, text: str, resolve: Callable[[str], str]) -> Any:
        """Parse "prediction", "NAME = prediction" or, with a model, "NAME: a=1, b=2"."""
        labelled = _LABELLED_LIST.fullmatch(text) if self.has_model else None
        if labelled and "=" not in labelled[1] and _NAMED_CANDIDATE.fullmatch(labelled[2]):
            return NamedCandidate(labelled[1].strip(), self._parse_candidate(labelled[2], resolve))

        named = _NAMED_CANDIDATE.fullmatch(text)
        is_parameter_list = self.has_model and re.search(f"{_COMMA}.*=", text)
        if named and not is_parameter_list:
            if self.model_outcome is not None and (find_name(named[1], [self.model_outcome]) or "~" in named[1]):
                return text
            return NamedCandidate(named[1], self._parse_candidate(named[2], resolve))

        if is_saved_result(text):
            return resolve(text)  # not loaded here, so that it is named after its file
        candidate = self._parse_candidate(text, resolve)
        return NamedCandidate(text, candidate) if isinstance(candidate, Mapping) else candidate

    def _parse_candidate(self, value: Any, resolve: Callable[[str], str]) -> Any:
        if isinstance(value, Mapping):
            return value
        if self.has_model and _NAMED_CANDIDATE.fullmatch(value) and not _FILE_AND_COLUMN.fullmatch(value):
            return parse_mapping(split_list([value]), "CANDIDATES")
        return _parse_prediction(value, resolve)


def _parse_prediction(value: Any, resolve: Callable[[str], str]) -> Any:
    """Parse a file, probabilities by class or quantiles by level. Any other text is an expression."""
    if isinstance(value, Mapping):
        return value
    if is_saved_result(value):
        return load(resolve(value))
    if match := _FILE_AND_COLUMN.fullmatch(value):
        return resolve(match[1]), match[2]
    if is_candidate_file(value):
        return resolve(value)
    if _CLASS_PROBABILITIES.fullmatch(value):
        return parse_mapping(split_list([value]), "PREDICTED", _LABELLED_VALUE)
    return value


def _parse_integer(text: str, flag: str) -> int:
    if not text.isdecimal() or len(text) > _MAX_INTEGER_DIGITS:
        raise InputError(
            _("{option} takes positive integers, as in 7,9, not {value}.", option=flag, value=format_value(text))
        )
    return int(text)


def _parse_numeric_mapping(value: Any, flag: str) -> dict[str, float]:
    if isinstance(value, Mapping):
        texts = {}
        for name, entry in value.items():
            # Format 1 allows {a = "1,b=2"} for "a=1,b=2".
            texts[name], *other_items = split_list([str(entry)]) or [""]
            texts |= parse_mapping(other_items, flag)
    else:
        texts = parse_mapping(split_list(value), flag)
    numbers = {}
    for name, text in texts.items():
        try:
            numbers[name] = float(evaluate_number(parse_expression(text)))
        except InputError:
            item = f"{name}={text}"
            raise InputError(
                _("{option} takes a number for each name, as in k=0.5, not {item}.", option=flag, item=item)
            ) from None
    return numbers


def _parse_costs(value: Any, flag: str) -> dict[str, Any]:
    try:
        costs = parse_mapping(value, flag, _LABELLED_LIST)
    except InputError:
        raise InputError(
            _('--cost takes "wait: A=120 ms, B=40 ms", once for each cost, not {text}.', text="; ".join(value))
        ) from None
    return _parse_inner_mappings(costs, flag, _ASSIGNMENT)


def _parse_target(value: Any, flag: str, resolve: Callable[[str], str]) -> Any:
    if isinstance(value, list) and len(value) == 1:
        path = resolve(value[0])
        if not _ASSIGNMENT.fullmatch(value[0]) or os.path.exists(path):
            return path
    return _parse_inner_mappings(parse_mapping(value, flag), flag, _LABELLED_VALUE)


def _parse_inner_mappings(outer: Mapping[str, Any], flag: str, pattern: re.Pattern[str]) -> dict[str, Any]:
    return {
        name: inner if isinstance(inner, Mapping) else parse_mapping(split_list([inner]), flag, pattern)
        for name, inner in outer.items()
    }
