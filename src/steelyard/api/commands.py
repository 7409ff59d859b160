"""The registry of commands. An entry names a public function, and states only how the command differs from it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any, Unpack

from steelyard.api.parameters import CommandParameter, read_parameters
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.objective import Objective
from steelyard.options import Data, DataOptions, Option
lazy from steelyard.api.demo import run_demo
lazy from steelyard.api.diff import diff
lazy from steelyard.assay.analyze import analyze_assay
lazy from steelyard.calibration.samples import invert
lazy from steelyard.comparison.compare import compare
lazy from steelyard.comparison.nested import compare_nested
lazy from steelyard.comparison.threshold import optimize_threshold
lazy from steelyard.estimation.fit import fit
lazy from steelyard.estimation.fit_each import fit_each
lazy from steelyard.estimation.fit_path import fit_path
lazy from steelyard.estimation.prediction_table import tabulate_predictions
lazy from steelyard.estimation.verify import verify
lazy from steelyard.inspection import inspect
lazy from steelyard.risk_estimation.risk import risk
lazy from steelyard.risk_estimation.sample_size import records_needed
lazy from steelyard.risk_estimation.simulate import simulate
lazy from steelyard.scoring.score import score

RESULT_OUTPUTS = (
    CommandParameter("verbose", Option(_("Also print the details, and long tables."), flags=("--verbose", "-v")), bool),
    CommandParameter("json", Option(_("Print the result as JSON.")), bool),
    CommandParameter("save", Option(_("Save the result as JSON."), "FILE", "path")),
    CommandParameter("report", Option(_("Write a report: one HTML page that works offline."), "FILE", "path")),
    CommandParameter("plot", Option(_("Save the report's charts as PNG or SVG."), "FILE", "path")),
)
LEDGER_OUTPUT = CommandParameter(
    "ledger", Option(_("Write each record's loss to a CSV, Parquet or xlsx file."), "FILE", "path")
)
_TABLE_OUTPUT = CommandParameter(
    "output", Option(_("Write the results to a CSV, Parquet or xlsx file."), "FILE", "path", flags=("--output", "-o"))
)
_LOSSES_FLAG = CommandParameter(
    "losses",
    Option(_("The columns already hold losses: name no ACTUAL, and no columns to take all those of numbers.")),
    bool,
)


class Command(FrozenDataclass):
    get_function: Callable[[], Callable[..., Any]]  # deferred, so that a command imports only its own function
    help: str
    examples: tuple[str, ...] = ()
    outputs: tuple[CommandParameter, ...] = RESULT_OUTPUTS  # applied to the result, not passed to the function
    extra_parameters: tuple[CommandParameter, ...] = ()  # consumed by `prepare_values`
    excluded_parameters: tuple[str, ...] = ()
    optional_arguments: tuple[str, ...] = ()  # passed as None when absent
    prepare_values: Callable[[Mapping[str, Any]], dict[str, Any]] = dict  # runs before the values are parsed
    call_with_objectives: Callable[..., Any] | None = None  # replaces the function when `loss` is repeated
    accepts_model_candidates: bool = False

    @cached_property
    def parameters(self) -> dict[str, CommandParameter]:
        """Every argument and option, by name."""
        return {
            parameter.name: parameter._replace(required=False)
            if parameter.name in self.optional_arguments
            else parameter
            for parameter in (*read_parameters(self.get_function()), *self.extra_parameters, *self.outputs)
            if parameter.name not in self.excluded_parameters
        }

    @property
    def reads_data(self) -> bool:
        return "data" in self.parameters


def _fit_each(objective: list[Objective], **arguments: Any) -> Any:
    return fit_each(objectives=objective, **arguments)


def _verify_saved_fit(fit: Annotated[str, Option(syntax="path")], data: Data, **options: Unpack[DataOptions]) -> Any:
    return verify(fit, data, **options)


def _prepare_score_columns(values: Mapping[str, Any]) -> dict[str, Any]:
    """Columns of losses or scores have no outcome, so the argument in its position is the first candidate."""
    values = dict(values)
    if not values.pop("losses", False) and not values.get("greater_is_better"):
        if not (values.get("actual") and values.get("candidates")):
            raise InputError(
                _("Name the outcome and at least one candidate, or pass --losses if the columns hold losses.")
            )
    elif first := values.pop("actual", None):
        others = values.get("candidates", [])
        values["candidates"] = {first: first, **others} if isinstance(others, Mapping) else [first, *others]
    return values


COMMANDS = {
    "fit": Command(
        lambda: fit,
        _(
            "Find the parameters that are best under an objective, with a proof.\n\n"
            'MODEL is an equation, "y = a*x + b", or a formula, "y ~ x". With --loss given more than once, each fit is '
            "scored under every loss."
        ),
        examples=(
            'fit data.csv "y = a*x + b" --weights "1/x**2" --weight-kind precision --subject-to "a >= 0"',
            'fit data.csv "y ~ x + C(batch)" --save fit.json --ledger residuals.csv',
            'fit standards.xlsx "signal = logistic4(conc)" --by plate --tolerance 15 --save curves.json',
            'fit data.csv "y ~ x" --loss squared --loss absolute --loss "huber(1)"',
        ),
        outputs=(LEDGER_OUTPUT, *RESULT_OUTPUTS),
        call_with_objectives=_fit_each,
    ),
    "fit-path": Command(
        lambda: fit_path,
        _("Fit a penalised model at many strengths, each with a proof."),
        examples=(
            'fit-path data.csv "y ~ ." --penalty lasso --report path.html',
            'fit-path data.csv "y ~ ." --penalty "ridge(cv)" --strengths 1,0.1,0.01',
        ),
        outputs=RESULT_OUTPUTS,
    ),
    "score": Command(
        lambda: score,
        _(
            "Score predictions under an objective.\n\n"
            'PREDICTED is a column, an expression, a saved fit, or chances by class, as in "cat: p_cat, dog: p_dog".'
        ),
        examples=('score data.csv y "x/2 + 7/6" --loss absolute --unit y=cm --ledger residuals.csv',),
        outputs=(LEDGER_OUTPUT, *RESULT_OUTPUTS),
    ),
    "compare": Command(
        lambda: compare,
        _(
            "Rank candidates under an objective, and show what would change the winner.\n\n"
            'Each of CANDIDATES is a column, an expression, a saved fit or, with --key, a file; "NAME = …" names it. '
            "Repeat --loss to see the ranking under several."
        ),
        examples=(
            'compare data.csv y "C = x/2 + 7/6" "D = x/2 + 5/4" --vary "x == 1" --exact',
            'compare data.csv y "C: a=1/2, b=7/6" "D: a=1/2, b=5/4" --model "y = a*x + b"',
            "compare truth.csv y first.csv second.csv --key id",
            "compare long.csv y forecast --long source --key day",
        ),
        outputs=(LEDGER_OUTPUT, *RESULT_OUTPUTS),
        extra_parameters=(_LOSSES_FLAG,),
        optional_arguments=("actual", "candidates"),
        prepare_values=_prepare_score_columns,
        call_with_objectives=lambda **arguments: compare(**arguments),
    ),
    "compare-nested": Command(
        lambda: compare_nested,
        _("Test whether a saved fit is significantly better than a special case of it."),
        examples=("compare-nested reduced.json full.json",),
    ),
    "risk": Command(
        lambda: risk,
        _(
            "Give intervals for the loss to expect in use, and the candidates that may be best.\n\n"
            'A candidate is a column, an expression, a saved fit, or a model to cross-validate, such as "y ~ x". '
            '"NAME = …" gives it a name.'
        ),
        examples=(
            'risk holdout.csv label m1 m2 --loss zero_one --target "region=north: 0.7, south: 0.3"',
            'risk sales.csv units "units ~ price" "units ~ price + promotion" --time week',
            "risk losses.csv --losses --time row --method mcs",
        ),
        extra_parameters=(_LOSSES_FLAG,),
        optional_arguments=("actual", "candidates"),
        prepare_values=_prepare_score_columns,
        accepts_model_candidates=True,
    ),
    "optimize-threshold": Command(
        lambda: optimize_threshold,
        _('Find the best rule "positive above t" over every threshold t. PREDICTED is a score or a saved fit.'),
        examples=(
            'optimize-threshold holdout.csv fraud p --loss "cost(fp=0.1*amount, fn=amount)" --save rule.json',
            'optimize-threshold holdout.csv fraud p --loss f1 --require "selection_rate <= 20%"',
        ),
    ),
    "records-needed": Command(
        lambda: records_needed,
        _("Count the records that put the average loss within TOLERANCE of the expected loss."),
        examples=("records-needed 0.1 --variance 1", "records-needed 0.02 --loss-range 0,1 --candidates 5"),
    ),
    "simulate": Command(
        lambda: simulate,
        _(
            "Draw samples from a known population, and watch their average loss close in on the expected loss.\n\n"
            "Each row of DATA is a case. PREDICTED is a column, an expression, a saved fit, or a model."
        ),
        examples=(
            'simulate population.csv y "x + 1/2" --probability p --sizes 10,100,1000 --tolerance 0.1',
            'simulate population.csv y "y = a*x + b" --probability p --report simulation.html',
        ),
    ),
    "predict": Command(
        lambda: tabulate_predictions,
        _("Predict each row of a table from a saved fit or threshold rule, with intervals where the fit allows them."),
        examples=("predict fit.json new.csv", "predict fit.json new.csv --output predictions.xlsx"),
    ),
    "invert": Command(
        lambda: invert,
        _(
            "Read samples off a calibration.\n\n"
            "FIT is a file written by fit --save. Rows of DATA with the same sample and dilution are replicates."
        ),
        examples=(
            "invert fit.json 0.5",
            "invert fit.json samples.csv --output results.xlsx",
            "invert fit.json wells.xlsx --sample id --reading od450 --dilution factor --level 0.99",
        ),
        outputs=(_TABLE_OUTPUT, *RESULT_OUTPUTS),
    ),
    "analyze-assay": Command(
        lambda: analyze_assay,
        _(
            "Accept or reject an assay run, and give the contents of its samples.\n\n"
            "DATA has a row for each well or injection, or is a plate reader's export with a --layout. An xlsx "
            "--output has a sheet for each table."
        ),
        examples=(
            'analyze-assay export.csv "od = logistic4(conc)" --layout layout.csv --weights "1/od**2" '
            "--acceptance-criteria ich-m10-ligand-binding --report run.html --output run.xlsx",
            'analyze-assay run.csv "area/is_area = a*conc + b" --weights "1/conc**2" '
            '--acceptance-criteria ich-m10-chromatography --exclude "12=missed injection"',
        ),
        outputs=(_TABLE_OUTPUT, *RESULT_OUTPUTS),
    ),
    "verify": Command(
        lambda: _verify_saved_fit,
        _("Check the status, value and bound of a saved fit against the data, without any solver."),
        examples=("verify fit.json data.csv",),
    ),
    "inspect": Command(
        lambda: inspect,
        _("Show how a file is read: its columns, its first records, and what is skipped or interpreted."),
        examples=("inspect data.xlsx --sheet March", 'inspect "runs/*.csv" --decimal ,'),
        excluded_parameters=("missing",),
    ),
    "diff": Command(
        lambda: diff,
        _("Say what differs between two saved results, and whether their values can be compared at all."),
        examples=("diff before.json after.json",),
    ),
    "demo": Command(
        lambda: run_demo,
        _("Follow three records from a fit, to the weight that changes the winner, to future use."),
        outputs=(),
    ),
}
