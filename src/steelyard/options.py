"""Option declarations, shared by Python calls, the command line and task files.

A public function declares an option by annotating the parameter with `Annotated[type, Option(...)]`. The parameter
gives the name, type and default, and `steelyard.api` derives the command-line option and the task key from it.
Annotations are evaluated lazily, so a declaration costs nothing in a Python call.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from inspect import CO_VARKEYWORDS
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args
lazy from concurrent.futures import Executor

from steelyard.errors import InputError, suggest_choices
from steelyard.i18n import LANGUAGES, _

# How a value is written as text. `steelyard.api.syntax` has a parser for each.
type Syntax = Literal[
    "scalar",  # one string, number or flag, according to the parameter's type
    "path",  # a file path, which a task file holds relative to itself
    "repeated",  # one item for each use of the option
    "list",  # items separated by commas: a,b
    "integers",  # integers separated by commas or spaces: 7,9
    "interval",  # LOW,HIGH
    "mapping",  # NAME=VALUE for each use of the option
    "numeric_mapping",  # k=0.5,b=1/3
    "prediction",  # an expression, a saved fit, or "cat: p_cat, dog: p_dog"
    "candidates",  # predictions, each with an optional "NAME =" prefix
    "costs",  # "wait: A=120 ms, B=40 ms"
    "target",  # "region=north: 0.7, south: 0.3", or a file path
]


class Option(NamedTuple):
    """What the command line and task files need to know about a parameter, beyond its name, type and default."""

    help: str = ""
    metavar: str | None = None
    syntax: Syntax = "scalar"
    choices: Collection[str] = ()  # not needed if the type is a Literal
    flags: tuple[str, ...] = ()  # command-line spellings, if other than the parameter's name
    keeps_empty: bool = False  # an empty list is passed on, and does not select the default

    def __repr__(self) -> str:
        return "Option(...)"  # keeps the signatures that help() prints readable


# Positional parameters that several functions have.
type Data = Annotated[Any, Option(syntax="path")]
type Predicted = Annotated[Any, Option(syntax="prediction")]
type Candidates = Annotated[Any, Option(syntax="candidates")]

# Keyword parameters that several functions have.
type Exact = Annotated[bool, Option(_("Work in fractions, with the numbers as they were typed."))]
type GreaterIsBetter = Annotated[
    bool, Option(_("The columns already hold scores, and more is better: name no ACTUAL."))
]
type TargetPopulation = Annotated[
    Any,
    Option(
        _('The mix in use: "region=north: 0.7, south: 0.3", once for each column, or a table of inputs.'),
        "COLUMN=SHARES|FILE",
        "target",
    ),
]
type TargetColumns = Annotated[
    Sequence[str] | str | None,
    Option(
        _("A column of that table to match; by default every input that it shares with the data. May be repeated."),
        "COLUMN",
        "repeated",
    ),
]
type Vary = Annotated[str | None, Option(_("A condition, or a column of categories, whose weights are moved."), "EXPR")]
type KeyColumns = Annotated[
    str | Sequence[str] | None, Option(_("A column that identifies a record. May be repeated."), "COLUMN", "repeated")
]
type LongColumn = Annotated[str | None, Option(_("In a long table, the column that names the candidates."), "COLUMN")]
type ConfidenceLevel = Annotated[float, Option(_("The level of confidence (default: 0.95)."))]
type IntervalLevel = Annotated[float, Option(_("The level of the intervals (default: 0.95)."))]
type LossRange = Annotated[
    Sequence[float] | None, Option(_("The least and the most that any one record could cost."), "LOW,HIGH", "interval")
]
type LossVariance = Annotated[float | None, Option(_("The true variance of one record's loss."))]
type FoldCount = Annotated[int | None, Option(_("The folds of cross-validation (default: 10)."), "N")]
type Seed = Annotated[int, Option(_("The seed of all random choices (default: 0)."))]
type TimeColumn = Annotated[
    str | None, Option(_('Records near in time may be alike. "row" is the order of the rows.'), "COLUMN")
]
LANGUAGE_OPTION = Option(_("The language of the output (default: the locale's)."), choices=LANGUAGES)
type OptionalExecutor = Executor | None  # An alias is evaluated lazily, unlike the annotations of a TypedDict.
type Language = Annotated[str | None, LANGUAGE_OPTION]


class ReadingOptions(TypedDict, total=False):
    """The options that control how a file is parsed."""

    sheet: Annotated[str | int | None, Option(_("The sheet of a workbook, by name or by position from 1."), "NAME")]
    header_row: Annotated[int | None, Option(_("The row that names the columns; 0 if none does."), "ROW")]
    last_row: Annotated[int | None, Option(_("The last row to read."), "ROW")]
    skip_rows: Annotated[
        str | Sequence[int | str | range] | None,
        Option(_("Rows that are not records, as in 1-53,60."), "ROWS", "list"),
    ]
    hidden_rows: Annotated[
        str | None,
        Option(_("Skip or keep the rows that a workbook hides, as a filter does."), choices=("skip", "keep")),
    ]
    na_values: Annotated[
        str | float | Sequence[str | float] | None,
        Option(_("Further cells that mean a missing value, as in ***,-999."), "CELLS", "list"),
    ]
    totals: Annotated[
        str | None, Option(_("What to do with rows that may be totals or averages."), choices=("skip", "keep"))
    ]
    delimiter: Annotated[str | None, Option(_('What separates cells: a character, "tab" or "space".'), "CHAR")]
    decimal: Annotated[str | None, Option(_("The decimal mark."), choices=(".", ","))]
    date_order: Annotated[str | None, Option(_("The order of day, month and year."), choices=("dmy", "mdy", "ymd"))]
    encoding: Annotated[str | None, Option(_("The encoding of a text file, such as gb18030."), "NAME")]


class DataOptions(ReadingOptions, total=False):
    """The options of every function that reads data, accepted as `**options: Unpack[DataOptions]`."""

    where: Annotated[str | None, Option(_("Use only the rows that satisfy this condition."), "EXPR")]
    missing: Annotated[Literal["error", "drop"], Option(_("What to do with rows that lack a value (default: error)."))]
    absent_labels: Annotated[
        Literal["error", "allow"],
        Option(_("What to do when an expression tests for a label that no row has (default: error).")),
    ]
    executor: OptionalExecutor
    lang: Language


_OBJECTIVE_KEYWORDS = ("loss", "weights", "weight_kind", "aggregate", "units", "reason", "penalty", "sigma")


def check_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
    """Reject a keyword that is neither a parameter of `function` nor among its `**options`, and suggest the closest."""
    if not keywords or not function.__code__.co_flags & CO_VARKEYWORDS:
        return  # Python raises TypeError, with its own suggestion
    accepted = _get_keyword_names(function)
    if not accepted.issuperset(keywords):  # only now, since evaluating the annotations runs their lazy imports
        accepted |= get_args(function.__annotations__["options"])[0].__optional_keys__
    for name in keywords:
        if name in accepted:
            continue
        if name in _OBJECTIVE_KEYWORDS:
            raise InputError(_("{name} is part of the objective. Pass sy.Objective({name}=...).", name=name))
        hint = suggest_choices(name, sorted(accepted - {"self"}))
        raise InputError(_("There is no option {name}. {hint}", name=name, hint=hint))


@cache
def _get_keyword_names(function: Callable[..., Any]) -> frozenset[str]:
    # inspect.signature would evaluate the annotations, and with them their lazy imports.
    code = function.__code__
    return DataOptions.__optional_keys__.union(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
