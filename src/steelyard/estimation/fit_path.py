"""The public function `fit_path`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Unpack

from steelyard.errors import InputError
from steelyard.estimation.fit import ClusterColumn, ParameterNames, SubjectTo
from steelyard.expressions.constraints import evaluate_number
from steelyard.expressions.parser import parse_expression
from steelyard.i18n import _
from steelyard.models.specification import read_specification
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.objective import Objective, to_objective
from steelyard.options import Data, DataOptions, FoldCount, Option, Seed, TimeColumn
from steelyard.results.fit_path import FitPath
from steelyard.results.result import public_api
from steelyard.validation import format_value, validate_integer
lazy from steelyard.estimation.penalized.path import solve_path

MAX_STRENGTHS = 1_000

type Strengths = Annotated[
    int | Sequence[float | str],
    Option(_("The number of strengths (default: 100), or a list of them, as in 1,0.1,0.01."), "N|NUMBERS", "list"),
]


@public_api
def fit_path(
    data: Data,
    model: str,
    objective: Objective | str | None = None,
    strengths: Strengths = 100,
    *,
    subject_to: SubjectTo = (),
    params: ParameterNames = None,
    cluster: ClusterColumn = None,
    time: TimeColumn = None,
    folds: FoldCount = None,
    seed: Seed = 0,
    **options: Unpack[DataOptions],
) -> FitPath:
    """Fit a penalised model at a sequence of strengths, each with a certificate of optimality.

    Parameters
    ----------
    data : table, str or path-like
        A data frame, a mapping of names to columns, a file path or a glob pattern.
    model : str
        A formula, or an equation that is linear in its parameters.
    objective : Objective or str, optional
        Its penalty has no strength, as in ``"lasso"``, or has ``cv`` to score each strength on held-out records too.
        The default penalty is ``"lasso"``.
    strengths : int or sequence of float, default 100
        Positive strengths, or how many to space geometrically from the one at which every term vanishes.
    subject_to, params
        As for `fit`.
    cluster, time, folds, seed
        As for `fit`, they determine the folds of ``cv``.
    **options
        The options of every function that reads data, such as `missing`, `sheet`, `executor` and `lang`.

    Returns
    -------
    FitPath

    Examples
    --------
    >>> import steelyard as sy
    >>> path = sy.fit_path({"x": [0, 1, 2], "y": [1, 2, 2]}, "y ~ x", sy.Objective(penalty="lasso"), strengths=3)
    >>> path.nonzero_counts
    [0, 1, 1]
    """
    objective = to_objective(objective)
    if objective.penalty is None:
        objective = objective.replace(penalty="lasso")
    if not (objective.active_penalty and objective.active_penalty.needs_strength):
        raise InputError(_('A path varies the strength, so leave it out of the penalty, as in penalty="lasso".'))
    checked_strengths = _validate_strengths(strengths)
    specification = read_specification(
        BoundObjective(data, objective, options),
        model,
        subject_to=subject_to,
        params=params,
        cluster=cluster,
        time=time,
        folds=folds,
        seed=seed,
    )
    return solve_path(specification, specification.open_dataset(), checked_strengths)


def _validate_strengths(strengths: Any) -> int | list[float]:
    if isinstance(strengths, str) or not isinstance(strengths, Sequence):
        return validate_integer("strengths", strengths, 1, MAX_STRENGTHS)
    if len(strengths) == 1 and isinstance(strengths[0], str) and strengths[0].isdecimal():  # from the command line
        return validate_integer("strengths", int(strengths[0][:20]), 1, MAX_STRENGTHS)
    try:
        values = [
            float(evaluate_number(parse_expression(item)) if isinstance(item, str) else item) for item in strengths
        ]
    except TypeError, ValueError, OverflowError:
        values = [math.nan]
    if not (0 < len(values) <= MAX_STRENGTHS and all(0 < value <= 1e150 for value in values)):
        raise InputError(
            _(
                "strengths takes a count, or from 1 to {limit} numbers above 0, not {value}.",
                limit=MAX_STRENGTHS,
                value=format_value(strengths),
            )
        )
    return values
