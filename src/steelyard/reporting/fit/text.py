"""The report of a fit."""

from collections.abc import Sequence
from itertools import compress, zip_longest

from steelyard.expressions.serialization import decode_tree
from steelyard.formatting import format_exact_quantity, format_level, format_number, format_quantity
from steelyard.i18n import _, format_list, gloss_keyword, join_messages
from steelyard.models.outcomes import is_transform
from steelyard.reporting.contribution import build_contribution_table
from steelyard.reporting.document import (
    Cell,
    Document,
    DocumentPart,
    KeyValueTable,
    Note,
    Paragraph,
    ReportTable,
    format_interval,
)
from steelyard.reporting.terminal import MAX_TABLE_ROWS
from steelyard.results.calibration import Standards, summarise_standards
from steelyard.results.fit import Fit
lazy from steelyard.reporting.calibration.text import (
    build_failure_table,
    build_standards_tables,
    describe_lack_of_fit,
    has_lack_of_fit,
    name_failed_standards,
)
lazy from steelyard.reporting.fit.equation import format_equation

_MAX_LISTED_ZEROS = 12  # A penalised fit with more parameters lists only those that are not 0.
_MAX_HEADLINE_MODEL_LENGTH = 80
_MAX_HEADLINE_PARAMS = 3
_MAX_HEADLINE_PARAMS_LENGTH = 80


def describe_fit(fit: Fit) -> Document:
    parts: list[DocumentPart] = []
    if fit.params:
        is_sparse = fit.objective.penalty is not None and len(fit.params) > _MAX_LISTED_ZEROS
        parts.append(_build_parameter_table(fit, _select_nonzero(fit.params) if is_sparse else fit.params))
    if fit.centered is not None:
        title = _("These estimates cancel in their leading digits. Centred near the data, the same fit is:")
        parts.append(ReportTable(title, [_("term"), _("coefficient")], [*map(list, fit.centered.params.items())]))
    # The strength and the number of non-zero parameters come before a list that may be long.
    parts.insert(
        0 if fit.objective.penalty and len(fit.params or ()) > _MAX_LISTED_ZEROS else len(parts),
        KeyValueTable(_list_key_facts(fit)),
    )
    details: list[DocumentPart] = [KeyValueTable(_list_method_facts(fit))]
    if fit.exact is not None and fit.exact.square is not None:
        parts.append(Paragraph(_("The sum of squares is {square}.", square=fit.exact.square)))
    if fit.constraints and fit.constraints[0].active is not None:
        rows = [[constraint.text, constraint.active, constraint.price] for constraint in fit.constraints]
        title = _("Shadow price: the decrease in the objective per unit by which a constraint is relaxed")
        parts.append(ReportTable(title, [_("constraint"), _("active"), _("price")], rows))
    reported_optimum_count = 1 if fit.answered else 0
    if len(fit.optima) > reported_optimum_count:
        rows = [[optimum.value, *optimum.params.values()] for optimum in fit.optima]
        details.append(ReportTable(_("Local optima found"), [_("value"), *fit.model.parameters], rows))
    parts += _build_sensitivity_tables(fit)
    if fit.standards is not None:
        parts.insert(0, build_failure_table([(None, fit.standards)], None))
        details += build_standards_tables(fit.standards, _("All standards"))
    else:
        details.append(build_contribution_table(fit.largest))
    parts += map(Note, _list_notes(fit))
    if fit.standards is None or not fit.answered:
        return Document(_("Fit"), _format_headline(fit), parts, details=details)
    details.insert(0, Paragraph(_format_headline(fit)))
    return Document(_("Calibration"), _format_calibration_headline(fit, fit.standards), parts, details=details)


def _format_calibration_headline(fit: Fit, standards: Standards) -> str:
    sentences = [summarise_standards(standards)]
    if failures := name_failed_standards(standards, fit.calibration.column if fit.calibration else "x"):
        sentences.append(_("Failed: {names}.", names=failures))
    if has_lack_of_fit(fit):
        sentences.append(_("The lack of fit is significant."))
    return join_messages(sentences)


def shorten_model(text: str) -> str:
    """Elide the middle terms of a long model, so that the verdict stays on the first line."""
    terms = text.split(" + ")
    if (
        len(text) > _MAX_HEADLINE_MODEL_LENGTH
        and len(terms) > 4
        and all(term.count("(") == term.count(")") for term in terms)
    ):
        return " + ".join([*terms[:2], "…", terms[-1]])
    return text


def _format_headline(fit: Fit) -> str:
    model = shorten_model(fit.model.text)
    if fit.status == "infeasible":
        conflict = "; ".join(fit.conflict)
        return _("The fit is infeasible. These constraints cannot hold together: {conflict}.", conflict=conflict)
    if fit.value is None:
        return _("The fit of {model} is unproved: no point was found.", model=model)
    value = format_exact_quantity(fit.exact and fit.exact.value, fit.value, fit.unit)
    if fit.status == "not_attained":
        return _(
            "The optimum is not attained: the value tends to {value} as {names} diverge.",
            value=value,
            names=format_list(fit.runaway),
        )
    if fit.status == "unproved":
        return _(
            "The fit of {model} is unproved: it reached {value}, which is not proved to be the minimum.",
            model=model,
            value=value,
        )
    point, is_local = _format_params(fit), fit.status == "local"
    if point is None and is_local:
        return _(
            "The fit of {model} is a local optimum, where the objective has the value {value}.",
            model=model,
            value=value,
        )
    if point is None:
        return _("The fit of {model} is optimal, and the objective has the value {value}.", model=model, value=value)
    if is_local:
        return _(
            "The fit of {model} is a local optimum at {point}, where the objective has the value {value}.",
            model=model,
            point=point,
            value=value,
        )
    return _(
        "The fit of {model} is optimal at {point}, where the objective has the value {value}.",
        model=model,
        point=point,
        value=value,
    )


def _format_params(fit: Fit) -> str | None:
    """Return the parameters for the headline, or None if they are too long or not unique."""
    params = (fit.exact or fit).params or {}
    if not 0 < len(params) <= _MAX_HEADLINE_PARAMS or fit.unique is False:
        return None
    text = ", ".join(f"{name} = {format_quantity(value, fit.param_units.get(name))}" for name, value in params.items())
    return text if len(text) <= _MAX_HEADLINE_PARAMS_LENGTH else None


def _select_nonzero(params: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in params.items() if value}


def _list_penalty_facts(fit: Fit) -> list[tuple[str, Cell]]:
    if fit.objective.penalty is None or fit.params is None or fit.loss_value is None or fit.penalty_value is None:
        return []
    loss, penalty = format_quantity(fit.loss_value, fit.unit), format_quantity(fit.penalty_value, fit.unit)
    counts = _("{count} of {total}", count=len(_select_nonzero(fit.params)), total=len(fit.params))
    facts: list[tuple[str, Cell]] = [(_("Loss + penalty"), f"{loss} + {penalty}"), (_("Non-zero parameters"), counts)]
    if fit.path is not None and fit.strength is not None:
        choice = _("{strength}, the best in {count} folds", strength=format_number(fit.strength), count=fit.path.folds)
        facts.insert(0, (_("Strength"), choice))
    return facts


def _format_interval(endpoints: list[float] | None) -> str | None:
    return format_interval(endpoints[0], endpoints[1]) if endpoints else None


def _build_parameter_table(fit: Fit, params: dict[str, float]) -> ReportTable:
    derived_rows: list[list[Cell]] = []
    for name, quantity in fit.derived.items():
        limits = None if quantity.lower is None or quantity.upper is None else [quantity.lower, quantity.upper]
        label = f"{name} = {quantity.expression}"
        derived_rows.append(
            [label, quantity.estimate, None, quantity.unit, quantity.stderr, _format_interval(limits), None]
        )
    stderr, intervals, ranges = fit.stderr, fit.intervals, fit.ranges
    # By column, since there may be millions of parameters and most columns are then empty.
    cells: list[Sequence[Cell]] = [
        list(params),
        list(params.values()),
        [fit.exact.params[name] for name in params] if fit.exact else (),
        list(map(fit.param_units.get, params)) if fit.param_units else (),
        [stderr[name] for name in params] if stderr else (),
        [_format_interval(intervals[name]) for name in params] if intervals else (),
        [_format_interval(ranges[name]) for name in params] if ranges else (),
    ]
    interval = _("{level} interval", level=format_level(fit.level))
    columns = [_("parameter"), _("estimate"), _("exact"), _("unit"), _("std. error"), interval, _("all optima")]
    is_kept = [bool(column) or bool(derived_rows) for column in cells]
    rows: list[Sequence[Cell]] = list(zip_longest(*compress(cells, is_kept)))
    # The terminal omits the end of a long table, which must not be the quantities that were asked for.
    rows = [*derived_rows, *rows] if len(rows) + len(derived_rows) > MAX_TABLE_ROWS else [*rows, *derived_rows]
    return ReportTable(None, list(compress(columns, is_kept)), rows).drop_empty_columns()


def _build_sensitivity_tables(fit: Fit) -> list[ReportTable]:
    """Tabulate the optimum against the multiplier of each varied group's weights."""
    tables, names = [], fit.model.parameters
    for sensitivity in fit.varied or []:
        rows: list[list[Cell]] = []
        for optimum in sensitivity.optima:
            solution = optimum.exact or optimum
            estimates = [solution.params[name] if solution.params else None for name in names]
            status = gloss_keyword(optimum.status)
            if optimum.unique is False:
                status = _("{status}, not unique", status=status)
            rows.append([optimum.t, *estimates, solution.value, status])
        condition = sensitivity.group if sensitivity.group == fit.vary else f'{fit.vary} == "{sensitivity.group}"'
        title = _("With the weights where {condition} multiplied by t", condition=condition)
        tables.append(ReportTable(title, ["t", *names, _("value"), _("status")], rows))
        if sensitivity.formulas is not None:
            formulas = [*sensitivity.formulas.items(), (_("value"), sensitivity.value_formula)]
            tables.append(ReportTable(None, [_("quantity"), _("at any t above 0")], formulas))
    return tables


def _list_key_facts(fit: Fit) -> list[tuple[str, Cell]]:
    model, facts = fit.model, _list_penalty_facts(fit)
    if fit.calibration is not None and (equation := format_equation(fit)):
        facts.append((_("Equation"), equation))
    if (absorbed := fit.absorbed) is not None:
        sizes = format_list(f"{category.name} ({len(category.levels):,})" for category in absorbed.categories)
        text = _(
            "{sizes}: {dof} degrees of freedom, {count} connected component(s)",
            sizes=sizes,
            dof=f"{absorbed.rank:,}",
            count=absorbed.component_count,
        )
        facts.append((_("Absorbed levels"), text))
    if fit.standards is not None:
        facts.append((_("Status"), gloss_keyword(fit.status)))
    if model.link is not None:
        scale = _("the log of the mean") if model.link == "log" else _("the log-odds")
        if model.classes:
            scale = _("the log-odds of each class against {label}", label=model.classes[0])
        facts.append((_("Scale of the model"), scale))
    if proof := _describe_proof(fit):
        facts.append((_("Proof"), proof))
    if method := _describe_interval_method(fit):
        facts.append((_("Intervals"), method))
    if model.sigma_x is not None:
        facts.append(
            (
                _("Errors in x"),
                _(
                    "sigma_x = {sigma}, by York's method: each weight is 1/(sigma² + slope²·sigma_x²)",
                    sigma=model.sigma_x,
                ),
            )
        )
    if (test := fit.chi_square) is not None and test.p_value is not None:
        statistic, p_value = format_number(test.statistic, 4), format_number(test.p_value, 2)
        text = _("{statistic} on {dof} degrees of freedom, p = {p}", statistic=statistic, dof=test.dof, p=p_value)
        facts.append((_("Chi-square"), text))
    if fit.standards is not None and fit.calibration is not None and fit.calibration.r_squared is not None:
        facts.append(("R²", fit.calibration.r_squared))
    if fit.calibration is not None and fit.calibration.lack_of_fit is not None:
        facts.append(describe_lack_of_fit(fit.calibration.lack_of_fit))
    return facts


def _describe_proof(fit: Fit) -> str | None:
    if fit.exact is not None:
        return _("in rational arithmetic, with no rounding")
    if fit.lower_bound is None or fit.gap is None:
        return None
    bound = format_quantity(fit.lower_bound, fit.unit)
    proof = _("lower bound {bound} (gap {gap})", bound=bound, gap=format_number(fit.gap, 2))
    if fit.certified_region is not None:
        ranges = (
            f"{format_number(low, 4)} ≤ {name} ≤ {format_number(high, 4)}"
            for name, (low, high) in fit.certified_region.bounds.items()
        )
        return _("{proof}, only where {ranges}", proof=proof, ranges=format_list(ranges, 10))
    if fit.dependent and fit.certificate.partition is None:
        names = format_list(fit.dependent)
        return _("{proof}, taking the columns of {names} as exactly dependent", proof=proof, names=names)
    return proof


def _describe_interval_method(fit: Fit) -> str | None:
    """Return None if the intervals need no explanation beyond the printed standard errors."""
    adjusted = fit.uncertainty.adjusted
    if adjusted is not None and adjusted.note is not None:
        return adjusted.note
    if fit.uncertainty.interval_method == "sandwich":
        return _("from the sandwich, since the scale of the noise may vary")
    if fit.uncertainty.interval_method == "score":
        return _("from the score test, since the outcomes are tied")
    return None if adjusted is None else _("from the profile, adjusted since the scale of the noise is not constant")


def _list_method_facts(fit: Fit) -> list[tuple[str, Cell]]:
    model = fit.model
    columns = format_list(name if name == column else f"{name} → {column}" for name, column in model.columns.items())
    names = _("columns {columns}; parameters {params}", columns=columns or "…", params=format_list(model.parameters))
    facts: list[tuple[str, Cell]] = [(_("Read as"), names)]
    methods = {
        "classical": _("classical") if fit.chi_square is None else _("from the known uncertainties"),
        "robust": _("sandwich"),
        "clustered": _("sandwich, clustered by {name}", name=str(fit.cluster)),
        "hac": _("sandwich, autocorrelated in {time}", time=str(fit.time)),
        "two_way": _(
            "sandwich, clustered by {name} and autocorrelated in {time}", name=str(fit.cluster), time=str(fit.time)
        ),
    }
    if fit.uncertainty.method is not None:
        facts.append((_("Standard errors"), methods[fit.uncertainty.method]))
    if fit.uncertainty.interval_method == "profile" and fit.uncertainty.adjusted is None:
        facts.append((_("Intervals"), _("from the profile of the objective")))
    return facts


def _list_notes(fit: Fit) -> list[str]:
    notes = list(fit.notes)
    is_curve_optimum = fit.status == "local" or fit.certificate.partition is not None
    if fit.dependent and is_curve_optimum:
        notes.append(
            _(
                "The data cannot determine {names}: other values give the same predictions.",
                names=format_list(fit.dependent),
            )
        )
    elif fit.dependent:
        notes.append(
            _(
                "The columns of {names} are dependent, to within rounding. The bound treats them as exactly so.",
                names=format_list(fit.dependent),
            )
        )
    if fit.unique is False and not is_curve_optimum and not fit.model.absorbed:
        notes.append(
            _("The optimum is not unique. The one shown is nearest to the midpoints of the parameters' ranges.")
        )
    elif fit.unique is False and not fit.dependent:
        notes.append(_("Other parameters are equally good."))
    if fit.status == "not_attained" and not fit.model.absorbed:
        notes.append(_("Bound those parameters with a constraint, leave out their terms, or add records."))
    if is_transform(decode_tree(fit.model.outcome)):
        notes.append(_("The outcome is transformed, so back-transformed predictions are not means."))
    if fit.chi_square is not None and fit.chi_square.p_value is not None and fit.chi_square.p_value < 0.01:
        notes.append(_("The residuals are larger than sigma allows: the model is wrong, or sigma is too small."))
    if fit.standards is not None and has_lack_of_fit(fit):
        notes.append(_("The curve misses the standards by more than their replicates differ. Try another model."))
    if fit.uncertainty.note:
        notes.append(fit.uncertainty.note)
    return notes
