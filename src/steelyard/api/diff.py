"""Compare two results field by field."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.objective.losses.registry import read_metric
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.options import Language, Option
from steelyard.results.assay import Assay
from steelyard.results.comparable import find_differences
from steelyard.results.diff import Change, Diff
from steelyard.results.fit import Fit
from steelyard.results.fit_path import FitPath
from steelyard.results.grouped_fit import Fits
from steelyard.results.result import ObjectiveResult, public_api
from steelyard.results.saved import load_if_path

type ResultOrPath = Annotated[ObjectiveResult | Assay | str | os.PathLike[str], Option(syntax="path")]
type _LeafValue = float | str | None

# The inputs and the main outputs of a result. A field that a kind of result lacks is skipped.
_COMPARED_FIELDS = (
    *("kind", "objective.loss", "objective.outcome", "objective.weights", "objective.weight_kind"),
    *(
        "objective.aggregate",
        "objective.penalty",
        "objective.denominator",
        "objective.units",
        "objective.reason",
        "unit",
    ),
    *("n", "dropped", "data.numbers", "data.labels", "fingerprint.objective", "fingerprint.data"),
    *("actual", "predicted", "model.text", "constraints", "level", "method", "status", "params", "value"),
    *("ranking", "excluded", "candidates", "best_set"),
)
_COMPARED_RUN_FIELDS = (
    "verdict",
    "range.low",
    "range.high",
    "blank_mean",
    "fit.objective.loss",
    "fit.objective.weights",
    "fit.params",
)
# A candidate is represented by the first of these that it has.
_CANDIDATE_FIELDS = ("total", "value", "estimate", "requirement")
# An optimality certificate bounds a value no more tightly than this.
_RELATIVE_TOLERANCE = 1e-9


@public_api
def diff(first: ResultOrPath, second: ResultOrPath, *, lang: Language = None) -> Diff:
    """List the differences between two results, and decide whether their values are comparable.

    Parameters
    ----------
    first, second : result, str or path-like
        Results that have an objective, or their saved files. They may be of different kinds. Or two assays.
    lang : {"en", "zh"}, optional
        The language of the result and of errors.

    Returns
    -------
    Diff

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"x": [0, 1, 2], "y": [1, 2, 2]}
    >>> result = sy.diff(sy.fit(data, "y ~ 1"), sy.fit(data, "y ~ x"))
    >>> result.comparable, result.better
    (True, 'second')
    """
    first, second = _load_result(first), _load_result(second)
    if isinstance(first, Assay) or isinstance(second, Assay):
        return _diff_assays(first, second)
    reasons: list[str] = list(find_differences(first, second))
    values: Any = [
        result._score if isinstance(result, Fit) else getattr(result, "value", None) for result in (first, second)
    ]
    if reasons or None in values:
        values = None
    return Diff(
        comparable=not reasons,
        obstacles=reasons,
        same_objective=first.fingerprint.objective == second.fingerprint.objective,
        same_data=first.fingerprint.data == second.fingerprint.data,
        better=None if values is None else _select_better(values[0], values[1], read_metric(first.objective.loss)),
        values=values,
        unit=None if reasons else first.unit,
        changes=list(_find_field_changes(first, second)),
        scope=_(
            "This sets two results side by side as they were recorded. It checks neither against its data, and a "
            "lower value on these records does not show that it will be lower on new ones."
        ),
    )._add_input_paths(*first._input_paths, *second._input_paths)


def _diff_assays(first: Any, second: Any) -> Diff:
    """An assay has no value, so neither is better. Two analyses are comparable if they have the same wells."""
    if not (isinstance(first, Assay) and isinstance(second, Assay)):
        raise InputError(_("diff compares an assay only with another assay. For its curve, pass assay.fit."))
    same_data = first.digest == second.digest
    first_objectives, second_objectives = (
        {run.fit.fingerprint.objective for run in assay.runs if run.fit is not None} for assay in (first, second)
    )
    return Diff(
        comparable=same_data,
        obstacles=[] if same_data else [_("The wells differ in their readings or their layout.")],
        same_objective=first_objectives == second_objectives,
        same_data=same_data,
        better=None,
        values=None,
        unit=None,
        changes=list(_find_changes(*(dict(_iter_assay_leaves(assay)) for assay in (first, second)))),
        scope=_("This sets two analyses side by side as they were recorded. It checks neither against its data."),
    )._add_input_paths(*first._input_paths, *second._input_paths)


def _iter_assay_leaves(assay: Assay) -> Iterator[tuple[str, _LeafValue]]:
    def join_path(*parts: object) -> str:
        return ".".join(str(part) for part in parts if part is not None)

    yield from _flatten_field("verdict", assay.verdict)
    yield from _flatten_field("model", assay.model)
    for name in assay.criteria._get_field_names() if assay.criteria else ():
        yield from _flatten_field(f"criteria.{name}", getattr(assay.criteria, name))
    for run in assay.runs:
        for path in _COMPARED_RUN_FIELDS[run.name is None :]:  # the verdict of a single run is the assay's
            yield from _flatten_field(join_path(run.name, path), _get_field(run, path))
    for well in assay.excluded:
        yield join_path("excluded", well.group, well.well or well.row), well.reason
    for sample in assay.samples:
        dilution = None if sample.dilution == 1 else f"{sample.dilution:g}x"
        for name in ("estimate", "flag"):
            yield from _flatten_field(join_path("samples", sample.group, sample.sample, dilution, name), sample[name])


def _load_result(result_or_path: Any) -> ObjectiveResult | Assay:
    result = load_if_path(result_or_path)
    if isinstance(result, Fits | FitPath):
        raise InputError(
            _(
                "diff takes single fits. In Python, select one with fit_of(group) or get_fit(index). On the command "
                "line, save a fit of one group with --where, or of one strength, as in --penalty 'lasso(0.1)'."
            )
        )
    if not isinstance(result, ObjectiveResult | Assay):
        raise InputError(
            _(
                "diff takes results that have an objective, such as fits and scores, not {type}.",
                type=type(result).__name__,
            )
        )
    return result


def _select_better(first: float, second: float, metric: object) -> Literal["first", "second", "tie"]:
    if isinstance(metric, SampleMetric):
        first, second = metric.convert_to_loss(first), metric.convert_to_loss(second)
    if _are_equal(first, second):
        return "tie"
    return "first" if first < second else "second"


def _are_equal(first: _LeafValue, second: _LeafValue) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)
    return first == second


def _find_field_changes(first: ObjectiveResult, second: ObjectiveResult) -> Iterator[Change]:
    for path in _COMPARED_FIELDS:
        yield from _find_changes(*(dict(_flatten_field(path, _get_field(result, path))) for result in (first, second)))


def _find_changes(first: dict[str, _LeafValue], second: dict[str, _LeafValue]) -> Iterator[Change]:
    for name in first | second:
        if not _are_equal(first.get(name), second.get(name)):
            yield Change(field=name, first=first.get(name), second=second.get(name))


def _get_field(result: object, path: str) -> Any:
    value: Any = result
    for name in path.split("."):
        value = getattr(value, name, None)
    return value


def _flatten_field(path: str, value: Any) -> Iterator[tuple[str, _LeafValue]]:
    """Yield the dotted path and value of each scalar within `value`."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flatten_field(f"{path}.{name}", item)
    elif isinstance(value, list) and value and hasattr(value[0], "name"):
        for candidate in value:
            attributes = (getattr(candidate, name, None) for name in _CANDIDATE_FIELDS)
            summary = next((attribute for attribute in attributes if attribute is not None), None)
            yield from _flatten_field(f"{path}.{candidate.name}", summary)
    elif isinstance(value, list):
        yield path, ", ".join(sorted(str(getattr(item, "text", item)) for item in value)) or None
    elif value is not None:
        yield path, float(value) if isinstance(value, int | float) else str(value)
