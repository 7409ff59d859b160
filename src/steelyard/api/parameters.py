"""Read option declarations from a function's signature."""

import inspect
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

from steelyard.i18n import _
from steelyard.objective.aggregates import AGGREGATE_NAMES
from steelyard.objective.losses.registry import DISTRIBUTION_LOSSES, LOSSES, METRICS, format_signature
from steelyard.objective.objective import WEIGHT_KINDS
from steelyard.options import Option


class CommandParameter(NamedTuple):
    """An argument or option of a command. `name` is also its Python keyword and its task key."""

    name: str
    option: Option
    value_type: type = str  # str, int, float or bool
    positional: bool = False
    required: bool = False

    @property
    def flags(self) -> tuple[str, ...]:
        return self.option.flags or ("--" + self.name.replace("_", "-"),)

    @property
    def multiple(self) -> bool:
        return self.option.syntax not in ("scalar", "path", "prediction")


# These replace the `objective` parameter. Each is an argument of `Objective`.
OBJECTIVE_PARAMETERS = (
    CommandParameter(
        "loss",
        Option(
            _(
                "The loss per record (default: squared): {losses}, or an expression in actual and predicted.",
                losses=", ".join(map(format_signature, LOSSES + DISTRIBUTION_LOSSES + METRICS)),
            ),
            "LOSS",
            "repeated",
        ),
    ),
    CommandParameter(
        "weights",
        Option(_('A column, an expression such as "1/x**2", or one weight for each row, as in 1,2,1.'), "EXPR"),
    ),
    CommandParameter(
        "weight_kind", Option(_("What the weights mean, which decides the uncertainty."), choices=WEIGHT_KINDS)
    ),
    CommandParameter(
        "aggregate", Option(_("How weighted losses become one number (default: mean)."), "|".join(AGGREGATE_NAMES))
    ),
    CommandParameter(
        "units",
        Option(_("The unit of a column. May be repeated."), "COLUMN=UNIT", "mapping", flags=("--unit", "--units")),
    ),
    CommandParameter("reason", Option(_("Your note on why this objective, shown with the result."), "TEXT")),
    CommandParameter(
        "penalty",
        Option(_("A penalty on the parameters: lasso(a), ridge(a) or elastic_net(a, l1=r). a may be cv."), "PENALTY"),
    ),
    CommandParameter("sigma", Option(_("The known standard uncertainty of each outcome."), "EXPR")),
)


def read_parameters(function: Callable[..., Any]) -> Iterator[CommandParameter]:
    """Yield the required positional parameters of `function`, and the other parameters that declare an `Option`."""
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "objective":
            yield from OBJECTIVE_PARAMETERS
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty:
            option, value_type = _read_annotation(parameter.annotation)
            yield CommandParameter(name, option or Option(), value_type, positional=True, required=True)
        else:
            annotations = {name: parameter.annotation}
            if parameter.kind is parameter.VAR_KEYWORD:
                (typed_dict,) = get_args(parameter.annotation)  # Unpack[typed_dict]
                annotations = dict(typed_dict.__annotations__)
                annotations.pop("executor", None)  # It declares no option, and its type is slow to import.
            for keyword, annotation in annotations.items():
                option, value_type = _read_annotation(annotation)
                if option is not None:
                    yield CommandParameter(keyword, option, value_type)


def _read_annotation(annotation: Any) -> tuple[Option | None, type]:
    """Return the declared option, if any, and the type that its text is converted to."""
    components = list(_flatten_annotation(annotation))
    option = next((component for component in components if isinstance(component, Option)), None)
    choices = tuple(component for component in components if isinstance(component, str))
    if option is not None and choices:
        option = option._replace(choices=choices)
    types = [component for component in components if component is not NoneType and not isinstance(component, Option)]
    return option, types[0] if types in ([bool], [int], [float]) else str


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Yield the union members, literal values and metadata of an annotation."""
    if isinstance(annotation, TypeAliasType):
        yield from _flatten_annotation(annotation.__value__)
    elif get_origin(annotation) in (Annotated, Union, Literal):
        for argument in get_args(annotation):
            yield from _flatten_annotation(argument)
    else:
        yield annotation
