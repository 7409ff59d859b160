"""The figures of a comparison, in page order."""

from steelyard.reporting.charts import Figure
from steelyard.reporting.comparison.murphy_figure import build_murphy_figures
from steelyard.reporting.comparison.ranking_figures import (
    build_alternative_figures,
    build_contribution_figures,
    build_worked_example_figures,
)
from steelyard.reporting.comparison.rate_figures import build_rate_figures
from steelyard.reporting.comparison.weight_figures import build_weight_figures
from steelyard.results.comparison import Comparison


def build_comparison_figures(result: Comparison) -> list[Figure]:
    if not result.ranking:
        return []
    return [
        *build_contribution_figures(result),
        *build_weight_figures(result),
        *build_rate_figures(result),
        *build_alternative_figures(result),
        *build_murphy_figures(result),
        *build_worked_example_figures(result),
    ]
