"""Curves that have a name, each with a grid of starting values."""

from collections.abc import Callable, Mapping
from itertools import product

import numpy as np

from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.expressions.ast import Call, Name, Node, Parameter, replace_nodes, walk_nodes
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

# From the values of x to the starting values of one parameter. Both have a row for each group.
type StartGrid = Callable[[Array], Array]

_TYPICAL_LOG_RANGE = 4  # of the doses in an assay


def _make_constant_grid(*values: float) -> StartGrid:
    return lambda x: np.tile(values, (len(x), 1))


def _make_range_grid(power: int, *multiples: float) -> StartGrid:
    """Return the grid of `multiples` times the range of x to `power`."""
    return lambda x: np.array(multiples) * np.ptp(x, axis=1, keepdims=True) ** power


def _make_hill_grid(*values: float) -> StartGrid:
    """The slopes are steeper where the doses span a narrow range, as years do."""

    def compute_grid(x: Array) -> Array:
        lowest, highest = _find_positive_range(x)
        log_range = np.log(highest / lowest)
        is_narrow = (log_range > 0) & (log_range < _TYPICAL_LOG_RANGE)
        return np.asarray(np.array(values) * np.where(is_narrow, _TYPICAL_LOG_RANGE / log_range, 1))

    return compute_grid


def _find_positive_range(x: Array) -> tuple[Array, Array]:
    highest = x.max(axis=1, keepdims=True)
    return np.where(x > 0, x, highest).min(axis=1, keepdims=True), highest


def _compute_log_grid(x: Array) -> Array:
    lowest, highest = _find_positive_range(x)
    return np.asarray(lowest * (highest / lowest) ** np.linspace(0.05, 0.95, 7))


def _compute_quantile_grid(x: Array) -> Array:
    return np.asarray(np.quantile(x, np.linspace(0, 1, 41), axis=1).T)


def _order_plateaus(points: Array) -> Array:
    """Swapping bottom with top and negating hill gives the same curve."""
    return np.where(points[:, 1:2] < points[:, :1], points[:, [1, 0, 2, 3]] * [1, 1, 1, -1], points)


def _make_width_positive(points: Array) -> Array:
    return np.column_stack([points[:, :3], np.abs(points[:, 3])])


class NamedCurve(FrozenDataclass):
    """An equation in x, with starting values for the parameters that do not enter linearly."""

    equation: str
    params: tuple[str, ...]
    start_grids: Mapping[str, StartGrid]
    descent_count: int = 2  # how many of the best starts are refined
    requires_nonnegative_x: bool = False
    domain: tuple[str, ...] = ()  # constraints at which a confidence interval ends
    convention: str | None = None  # a constraint that selects one of two parameter vectors for the same curve
    apply_convention: Callable[[Array], Array] = lambda points: points

    def generate_starts(self, x: Array, user_start: Array) -> Array:
        """Return the product of the grids, as groups × starts × parameters. `user_start` overrides it unless NaN."""
        grids = [self.start_grids.get(name, _make_constant_grid(0.0))(x) for name in self.params]
        combinations = np.array(list(product(*(range(grid.shape[1]) for grid in grids))))
        starts = np.stack([grid[:, indices] for grid, indices in zip(grids, combinations.T, strict=True)], axis=-1)
        return np.where(np.isnan(user_start), starts, user_start)


CURVES = {
    "logistic4": NamedCurve(
        "bottom + (top - bottom)/(1 + (ec50/x)**hill)",
        ("bottom", "top", "ec50", "hill"),
        {"ec50": _compute_log_grid, "hill": _make_hill_grid(0.9, 2.7)},
        requires_nonnegative_x=True,
        domain=("ec50 >= 0",),
        convention="top >= bottom",
        apply_convention=_order_plateaus,
    ),
    "logistic5": NamedCurve(
        # 1/(1 + (2**(1/s) - 1)*u)**s, in a form that stays accurate as s grows
        "bottom + (top - bottom)*exp(-asymmetry*log1p(expm1(log(2)/asymmetry)*(ec50/x)**hill))",
        ("bottom", "top", "ec50", "hill", "asymmetry"),
        {
            "ec50": _compute_log_grid,
            "hill": _make_hill_grid(0.9, 2.7, -0.9, -2.7),
            "asymmetry": _make_constant_grid(0.4, 1.1, 3.0),
        },
        descent_count=6,
        requires_nonnegative_x=True,
        domain=("ec50 >= 0", "asymmetry >= 0"),
    ),
    "michaelis_menten": NamedCurve(
        "vmax*x/(km + x)", ("vmax", "km"), {"km": _compute_log_grid}, requires_nonnegative_x=True, domain=("km >= 0",)
    ),
    "exponential_decay": NamedCurve(
        "floor + amplitude*exp(-rate*x)",
        ("floor", "amplitude", "rate"),
        {"rate": _make_range_grid(-1, -10, -3, -0.5, 0.5, 1.5, 4, 10, 30, 100, 1000)},
    ),
    "power_law": NamedCurve(
        "scale*x**exponent",
        ("scale", "exponent"),
        {"exponent": _make_constant_grid(-4.1, -2.1, -1.1, -0.4, 0.1, 0.5, 1.1, 2.1, 4.1)},
        requires_nonnegative_x=True,
    ),
    "gaussian_peak": NamedCurve(
        "baseline + height*exp(-((x - center)/width)**2/2)",
        ("baseline", "height", "center", "width"),
        {"center": _compute_quantile_grid, "width": _make_range_grid(1, 0.01, 0.03, 0.1, 0.3)},
        descent_count=4,
        convention="width >= 0",
        apply_convention=_make_width_positive,
    ),
}


def find_curve_call(right_side: Node) -> Call | None:
    """Return the call of a named curve that `right_side` is, or None if it contains none."""
    curve_call = next((node for node in walk_nodes(right_side) if isinstance(node, Call) and node.op in CURVES), None)
    if curve_call is not None and (curve_call is not right_side or len(curve_call.args) != 1):
        raise InputError(
            _(
                "A named curve takes one argument and stands alone, as in y = {name}(x). In place of {text}, write "
                "its equation out: {equation}.",
                name=curve_call.op,
                text=format_expression(right_side),
                equation=CURVES[curve_call.op].equation,
            )
        )
    return curve_call


def expand_named_curve(name: str, argument: Node) -> Node:
    """Return the equation of the named curve, with `argument` in place of x."""

    def resolve_name(node: Node) -> Node | None:
        if not isinstance(node, Name):
            return None
        return argument if node.name == "x" else Parameter(node.name)

    return replace_nodes(parse_expression(CURVES[name].equation), resolve_name)
