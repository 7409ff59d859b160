"""The ledger's columns in rational arithmetic."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from steelyard.data.table import Block
from steelyard.execution.exact import convert_to_exact_block, evaluate_exact_rows, read_exact_blocks
from steelyard.expressions.ast import LabelEquality, Node
from steelyard.expressions.rational import to_fraction
from steelyard.frozen import FrozenDataclass
from steelyard.scoring.loss_sums import summarise_candidates
from steelyard.scoring.scorer import PredictionPair, Scorer


class ExactLedger(FrozenDataclass):
    weights: Node | None
    denominator: Fraction

    @classmethod
    def from_scorer(cls, scorer: Scorer) -> ExactLedger:
        """Compute the objective's denominator, in one pass."""
        records, objective = scorer.records, scorer.bound_objective.objective
        divisor = sum(
            summarise_candidates([np.zeros(len(block), dtype=object)], block, objective.aggregator, exact=True).weight[
                0
            ]
            for block in read_exact_blocks(records)
        )
        denominator = objective.aggregator.get_denominator(divisor, records.counts.complete_count)
        return cls(records.weights, to_fraction(denominator))

    def compute_columns(self, pair: PredictionPair, float_block: Block) -> dict[str, list[Fraction]]:
        """Return the ledger's numeric columns. Predicted labels and classes have only the last three."""
        block = convert_to_exact_block(float_block, self.weights)
        columns = {}
        if not pair.prediction.classes and not isinstance(pair.prediction.trees[0], LabelEquality):
            actual = evaluate_exact_rows(pair.actual, block)
            predicted = evaluate_exact_rows(pair.prediction.build_mean_trees()[0], block)
            columns = {"actual": actual, "predicted": predicted, "residual": actual - predicted}
        losses = replace(pair, exact_tail=None).compute_exact_losses(block)
        weights = np.ones(len(block), dtype=object) if block.weights is None else block.weights
        if pair.exact_tail is not None:
            weights = weights * pair.exact_tail.compute_factors(losses, block)
        columns |= {"loss": losses, "weight": weights}
        fractions = {name: list(map(to_fraction, values)) for name, values in columns.items()}
        return fractions | {"contribution": [to_fraction(value) / self.denominator for value in losses * weights]}

    def format_columns(self, pair: PredictionPair, block: Block) -> dict[str, list[str | None]]:
        """Return the columns as text, under names such as `exact_residual`."""
        columns = self.compute_columns(pair, block)
        return {
            f"exact_{name}": list(map(str, columns[name])) if name in columns else [None] * len(block)
            for name in ("predicted", "residual", "loss", "weight", "contribution")
        }
