"""The result of fitting a model separately to each group of a table."""

from dataclasses import field
from typing import Any, ClassVar, Unpack, cast

lazy import polars as pl

from steelyard.data.table import Array, format_label
from steelyard.errors import InputError, suggest_choices
from steelyard.execution.views import format_group_name
from steelyard.i18n import _, translate
from steelyard.options import DataOptions
from steelyard.results.fit import Fit, is_answer
from steelyard.results.frames import build_frame
from steelyard.results.record import Record
from steelyard.results.result import BaseResult, public_api
from steelyard.results.statement import ObjectiveStatement


class GroupFit(Record):
    """The fit of one group, with a summary that can be read without evaluating a lazy `fit`."""

    name: str
    status: str  # the status of `fit`, or "error" if there is none
    n: int
    params: dict[str, float] | None
    stderr: dict[str, float | None] | None
    value: float | None
    problem: str | None
    fit: Fit | None

    @property
    def _is_solved(self) -> bool:
        return is_answer(self.status, self.params)

    def _get_derived(self, name: str, field_name: str) -> float | None:
        quantity = None if self.fit is None else self.fit.derived.get(name)
        return None if quantity is None else quantity[field_name]


class Fits(BaseResult):
    """One fit per group, from `fit` with `by`.

    Attributes
    ----------
    model : str
        The model as written.
    parameters : list of str
        The names of its parameters.
    derived : list of str
        The names of the derived quantities, which each group's `fit` has.
    by : str
        The grouping column or expression. Several are separated by commas.
    groups : list
        One entry per group, with `name`, `status`, `n`, `params`, `stderr`, `value`, `problem` and `fit`.
        A group that could not be fitted has the status "error", and the reason in `problem`.
    n, dropped : int
        The numbers of records fitted, and dropped for missing values.

    Examples
    --------
    >>> import steelyard as sy
    >>> fits = sy.fit({"g": ["A", "A", "B", "B"], "y": [1, 3, 5, 9]}, "y = c", by="g")
    >>> [(group.name, round(group.params["c"], 6)) for group in fits.groups]
    [('A', 2.0), ('B', 7.0)]
    """

    kind = "fits"
    _operations: ClassVar = {
        "describe": "steelyard.reporting.fit.groups:describe_grouped_fit",
        "figures": "steelyard.reporting.fit.figures:build_grouped_fit_figures",
        "predict": "steelyard.models.grouped_prediction:predict_groups",
        "as_prediction": "steelyard.models.grouped_prediction:build_grouped_prediction",
    }

    model: str
    parameters: list[str]
    derived: list[str] = field(default_factory=list)
    by: str
    objective: ObjectiveStatement
    unit: str | None
    n: int
    dropped: int = 0
    groups: list[GroupFit]
    reading: list[str]
    scope: str

    def _describe_missing_field(self, name: str) -> str:
        if name.startswith("_") or not (hasattr(Fit, name) or name in Fit._get_field_names()):
            return super()._describe_missing_field(name)
        problem = _("A fit with by= has one {name} for each group. Write fits.fit_of(group).{name}.", name=name)
        return translate(problem, self._resolve_language())

    @property
    def answered(self) -> bool:
        """Whether every group reached a global or local optimum."""
        return all(group._is_solved for group in self.groups)

    @property
    def checks_passed(self) -> bool | None:
        # `fit` may be lazy. A tolerance applies to every group, and a group that fails it has a `problem`.
        first_fit = next((group.fit for group in self.groups if group._is_solved and not group.problem), None)
        outcomes = [group.fit and group.fit.checks_passed for group in self.groups if group.problem]
        if first_fit is not None:
            outcomes.append(first_fit.checks_passed)
        return None if all(outcome is None for outcome in outcomes) else all(outcomes)

    @public_api
    def predict(self, data: Any, **options: Unpack[DataOptions]) -> Array:
        """Predict the outcome for each row of a table, with the fit of that row's group.

        Parameters
        ----------
        data : table, str or path-like
            A table with the columns that `by` and the model read.
        **options
            The options of every function that reads data, such as `missing`, `sheet`, `executor` and `lang`.

        Returns
        -------
        numpy.ndarray
            The predictions, as from `Fit.predict`.

        Raises
        ------
        InputError
            If a row's group has no fitted parameters.

        Examples
        --------
        >>> import steelyard as sy
        >>> fits = sy.fit({"g": ["A", "A", "B", "B"], "y": [1, 3, 5, 9]}, "y = c", by="g")
        >>> fits.predict({"g": ["B", "A"]}).round(6).tolist()
        [7.0, 2.0]
        """
        return cast("Array", self._dispatch("predict", data, options))

    def fit_of(self, name: Any) -> Fit:
        """Return the fit of one group.

        Parameters
        ----------
        name : str, number or tuple
            The group's name, or its value in each column of `by`.

        Returns
        -------
        Fit

        Raises
        ------
        InputError
            If there is no such group, or it could not be fitted.

        Examples
        --------
        >>> import steelyard as sy
        >>> fits = sy.fit({"g": ["A", "A", "B", "B"], "y": [1, 3, 5, 9]}, "y = c", by="g")
        >>> round(fits.fit_of("B").params["c"], 6)
        7.0
        """
        groups = {group.name: group for group in self.groups}
        label = format_group_name(name) if isinstance(name, tuple | list) else format_label(name)
        if label not in groups:
            raise InputError(_("There is no group {name}. {hint}", name=label, hint=suggest_choices(label, groups)))
        group = groups[label]
        if group.fit is None:
            raise InputError(_("Group {name} has no fit. {problem}", name=label, problem=group.problem))
        return group.fit._add_input_paths(*self._input_paths)

    @property
    def table(self) -> pl.DataFrame:
        """A table with one row per group, including its parameters and their standard errors.

        Examples
        --------
        >>> import steelyard as sy
        >>> sy.fit({"g": ["A", "A", "B", "B"], "y": [1, 3, 5, 9]}, "y = c", by="g").table.columns
        ['group', 'status', 'n', 'c', 'stderr(c)', 'value', 'problem']
        """
        leading_names, trailing_names = ["group", "status", "n"], ["value", "problem"]
        parameter_names = [
            f"{name} (parameter)" if name in leading_names + trailing_names else name
            for name in self.parameters + self.derived
        ]
        stderr_names = [f"stderr({name})" for name in self.parameters + self.derived]
        rows = []
        for group in self.groups:
            estimates = [(group.params or {}).get(name) for name in self.parameters]
            stderrs = [(group.stderr or {}).get(name) for name in self.parameters]
            estimates += [group._get_derived(name, "estimate") for name in self.derived]
            stderrs += [group._get_derived(name, "stderr") for name in self.derived]
            rows.append([group.name, group.status, group.n, *estimates, *stderrs, group.value, group.problem])
        column_names = leading_names + parameter_names + stderr_names + trailing_names
        return build_frame(dict(zip(column_names, zip(*rows, strict=True), strict=True)), self._resolve_language())
