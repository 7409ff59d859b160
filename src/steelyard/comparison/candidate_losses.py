"""The losses of several candidates on the same records, in floating-point or rational arithmetic."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np

from steelyard.comparison.rounding import BoundedValue
from steelyard.data.table import Array, Block
from steelyard.execution.dataset import Dataset, build_request
from steelyard.execution.reduction import merge_summaries
from steelyard.expressions.ast import Parameter, make_negation
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.objective.objective import Objective
from steelyard.scoring.grouping import Grouping
from steelyard.scoring.loss_sums import LossSums, sum_by_group, summarise_candidates
from steelyard.scoring.scorer import LossEvaluator, PredictionPair, Scorer, merge_requests
from steelyard.tolerances import EPS, TIE_TOLERANCE
lazy from steelyard.comparison.fused import build_fused_summariser
lazy from steelyard.execution.exact import read_exact_blocks
lazy from steelyard.expressions.rational import to_fraction

_RIVALS_PER_BATCH = 28


class CandidateLosses(FrozenDataclass):
    """An objective, a dataset and an ordered set of candidates, with the passes that sum their losses."""

    objective: Objective
    unit: str | None
    pairs: tuple[PredictionPair, ...]
    records: Dataset
    exact: bool
    is_negated: bool = False  # the losses are negated scores, of which the greatest is the best

    @classmethod
    def from_scorer(cls, scorer: Scorer, exact: bool, is_negated: bool = False) -> CandidateLosses:
        pairs = scorer.pairs
        if is_negated:
            pairs = tuple(replace(pair, custom_loss=make_negation(Parameter("predicted"))) for pair in pairs)
        return cls(scorer.bound_objective.objective, scorer.unit, pairs, scorer.records, exact, is_negated)

    @property
    def metric(self) -> SampleMetric | None:
        loss = self.objective.loss_function
        return loss if isinstance(loss, SampleMetric) else None

    def convert_to_losses(self, values: Mapping[str, BoundedValue]) -> dict[str, BoundedValue]:
        """Map reported values to quantities of which the least is the best."""
        convert = self.metric.convert_to_loss if self.metric else operator.neg if self.is_negated else None
        if convert is None:
            return dict(values)
        return {name: BoundedValue(convert(value), error) for name, (value, error) in values.items()}

    @property
    def names(self) -> list[str]:
        return [pair.prediction.name for pair in self.pairs]

    @property
    def denominator(self) -> float:
        return self.objective.get_denominator(self.records.counts)

    def select_names(self, names: Iterable[str]) -> CandidateLosses:
        pairs_by_name = dict(zip(self.names, self.pairs, strict=True))
        return replace(self, pairs=tuple(pairs_by_name[name] for name in names))

    def select_indices(self, indices: Iterable[int]) -> CandidateLosses:
        return replace(self, pairs=tuple(self.pairs[index] for index in indices))

    def to_floating_point(self) -> CandidateLosses:
        return replace(self, exact=False)

    def require_unchanged_data(self) -> CandidateLosses:
        """Return a copy whose passes check the digest, for work done after the result has been returned."""
        return replace(self, records=self.records.require_unchanged())

    def iter_batches(self) -> Iterator[tuple[slice, CandidateLosses]]:
        """Yield the first candidate with each batch of its rivals, and the batch's slice of the rivals.

        Many columns make blocks short, and a pass over short blocks is dominated by NumPy's call overhead.
        """
        records = self.records
        rivals = self.pairs[1:]
        if len(rivals) <= _RIVALS_PER_BATCH or not records.table.in_memory or records.counts.dropped_count:
            yield slice(None), self
            return
        for start in range(0, len(rivals), _RIVALS_PER_BATCH):
            batch = slice(start, start + _RIVALS_PER_BATCH)
            pairs = (self.pairs[0], *rivals[batch])
            request = merge_requests([*(pair.request for pair in pairs), build_request(pairs[0].custom_loss)])
            batch_records = Dataset(records.table, request, records.weights, records.options)
            yield batch, replace(self, pairs=pairs, records=batch_records)

    def map_reduce[Summary](self, summarise: Callable[[Block, Iterator[Array]], Summary]) -> Summary:
        """Make one pass, calling `summarise` with each block and the unweighted losses of each candidate.

        In exact mode, a floating-point pass must already have validated the records.
        """
        if self.exact:
            summaries = (
                summarise(block, (pair.compute_exact_losses(block) for pair in self.pairs))
                for block in read_exact_blocks(self.records)
            )
            return reduce(merge_summaries, summaries)
        losses = LossEvaluator(self.pairs)
        return self.records.map_reduce(lambda block: summarise(block, losses.iter_losses(block)))

    def compute_sums(self, grouping: Grouping | None = None, *, use_weights: bool = True) -> LossSums:
        """Sum the losses of each candidate in each group. The same precondition applies as to `map_reduce`."""
        exact, pairs, aggregator = self.exact, self.pairs, self.objective.aggregator
        group_count = 1 if grouping is None else len(grouping.levels)
        has_rounded_residuals = not exact and bool(pairs) and not pairs[0].loss.is_classification

        def summarise_block(block: Block, losses: Iterator[Array]) -> LossSums:
            if not use_weights and block.weights is not None:
                terms = None if block.denominators is None else block.denominators / block.weights
                block = replace(block, weights=None, denominators=terms)
            group_indices = None if grouping is None else grouping.assign_groups(block, exact)
            sums = summarise_candidates(losses, block, aggregator, group_indices, group_count, exact=exact)
            if not has_rounded_residuals:
                return replace(sums, outcome_squares=np.zeros(group_count))
            squares = block.apply_weights(pairs[0].evaluate_actual(block) ** 2)
            return replace(sums, outcome_squares=sum_by_group(squares, group_indices, group_count))

        if exact:
            sums = self.map_reduce(summarise_block)
            to_fractions = np.frompyfunc(to_fraction, 1, 1)
            return replace(sums, total=to_fractions(sums.total), weight=to_fractions(sums.weight))
        fused_summariser = None
        if (
            self.records.use_jit
            and grouping is None
            and use_weights
            and not (aggregator.epigraph or aggregator.is_tail)
        ):
            fused_summariser = build_fused_summariser(pairs, aggregator, self.records)
        losses = LossEvaluator(pairs)
        return self.records.map_reduce(
            lambda block: summarise_block(block, losses.iter_losses(block)), fused_summariser
        )

    def bound_totals(self, sums: LossSums, group: int) -> list[BoundedValue]:
        """Return each candidate's total in one group, with a bound on its rounding error."""
        totals = sums.total[group]
        if self.exact:
            return [BoundedValue(total) for total in totals]
        return list(map(BoundedValue, totals.tolist(), self.bound_errors(sums, [group])[0].tolist(), strict=True))

    def bound_errors(self, sums: LossSums, groups: Array | list[int]) -> Array:
        """Bound the rounding error of each candidate's total, in each of `groups`.

        The bound covers the summation, and an error of one unit in the last place (ulp) in each outcome.
        """
        totals = sums.total[groups]
        weight, outcome_squares = sums.weight[groups, None], sums.outcome_squares[groups, None]
        if sums.aggregator.is_ratio:  # `weight` is the denominator, and the total weight bounds that of any group
            weight = self.records.counts.total_weight
        if sums.aggregator.epigraph:  # a maximum has the error of one record, not of their sum
            weight, outcome_squares = weight / sums.count[groups, None], outcome_squares / sums.count[groups, None]
        magnitudes = np.where(np.isfinite(totals), np.abs(totals), 0)
        errors: Array = TIE_TOLERANCE * magnitudes
        if self.pairs and self.pairs[0].custom_loss is None:
            # The weighted norm of the outcomes' errors. Cauchy-Schwarz bounds its effect on |r| and r².
            ulp_norm = EPS * np.sqrt(np.where(outcome_squares < np.inf, outcome_squares, 0.0))
            match self.objective.loss_function.unit_power:
                case 0:
                    errors += EPS * weight * (outcome_squares > 0)
                case 1:
                    errors += ulp_norm * np.sqrt(weight)
                case _:
                    errors += ulp_norm * (2 * np.sqrt(magnitudes) + ulp_norm)
        return errors
