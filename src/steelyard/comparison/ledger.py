"""The operations of a `Comparison` that read its records."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from steelyard.comparison.score_columns import PLACEHOLDER_OUTCOME
from steelyard.data.table import Block
from steelyard.errors import InputError, suggest_choices
from steelyard.execution.dataset import build_request
from steelyard.forking import check_polars_threads
from steelyard.formatting import escape_unencodable
from steelyard.i18n import _
from steelyard.objective.bound_objective import allow_absent_labels
from steelyard.options import DataOptions
from steelyard.results.comparison import Comparison
from steelyard.scoring.alignment import align_candidates
from steelyard.scoring.ledger import build_ledger_frame, compute_ledger_columns, get_scorer, map_frames, restore_scorer
from steelyard.scoring.scorer import Scorer
lazy from steelyard.scoring.exact_ledger import ExactLedger


def iter_comparison_ledger_frames(result: Comparison, names: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
    """Yield one row per record and candidate. `gap` is the candidate's contribution minus the winner's."""
    check_polars_threads()
    scorer, denominator = get_scorer(result), result.objective.denominator
    pairs_by_name = {pair.prediction.name: pair for pair in scorer.pairs}
    ranked_names = [entry.name for entry in result.ranking]
    pairs = [pairs_by_name[name] for name in names or ranked_names]
    omitted_names = _find_omitted_inputs(result, scorer)
    exact_ledger = ExactLedger.from_scorer(scorer) if result._is_exact else None

    def build_frame(block: Block) -> pl.DataFrame:
        inputs = replace(
            block,
            numbers={name: values for name, values in block.numbers.items() if name not in omitted_names},
            labels={name: labels for name, labels in block.labels.items() if name not in omitted_names},
        )
        if not ranked_names:
            return build_ledger_frame(inputs.take(slice(0)), {})
        winner_contributions = compute_ledger_columns(pairs_by_name[ranked_names[0]], block, denominator)[
            "contribution"
        ]
        frames = []
        for pair in pairs:
            columns = compute_ledger_columns(pair, block, denominator)
            # Two infinite contributions have a gap of 0, not NaN.
            is_equal = columns["contribution"] == winner_contributions
            gaps = np.where(is_equal, 0.0, columns["contribution"] - winner_contributions)
            gaps = 0 - gaps if result.greater_is_better else gaps
            candidate_column = [escape_unencodable(pair.prediction.name)] * len(block)
            columns = {"candidate": candidate_column, **columns, "gap": gaps}
            if exact_ledger:
                columns |= exact_ledger.format_columns(pair, block)
            frames.append(build_ledger_frame(inputs, columns))
        return pl.concat(frames, how="vertical_relaxed")

    return map_frames(scorer.records.require_unchanged(), build_frame)


def _find_omitted_inputs(result: Comparison, scorer: Scorer) -> set[str]:
    """Return the columns that fewer than half of the candidates read, unless they have another role.

    At most twice as many columns as the average candidate reads remain, so the ledger is linear in the candidates.
    """
    requests = [pair.prediction.request for pair in scorer.pairs]
    reader_counts = Counter(name for request in requests for name in {*request.numbers, *request.labels})
    shared = build_request(scorer.actual, scorer.bound_objective.weights, scorer.bound_objective.custom_loss_tree)
    omitted_names = {name for name, count in reader_counts.items() if 2 * count < len(requests)}
    return omitted_names - {*shared.numbers, *shared.labels, *result.key, result.by, result.vary}


def select_records_to_drop(result: Comparison, rival: str | None) -> pl.DataFrame:
    if result.robustness is None:
        raise InputError(result.reasons["robustness"])
    margins = {margin.rival: margin for margin in result.robustness.rivals}
    if rival is None:
        rival = min(margins, key=lambda name: margins[name].records_to_drop, default="")
    if rival not in margins:
        raise InputError(
            _(
                "rival must name a ranked candidate other than the winner, not {name}. {hint}",
                name=rival,
                hint=suggest_choices(rival, margins),
            )
        )
    margin = margins[rival]
    if margin.records_to_drop == math.inf:
        raise InputError(
            _(
                "Dropping records cannot end the lead over {name}, which has the higher loss on every record.",
                name=rival,
            )
        )
    # With exchange rates, each record also carries its share of the difference in the other costs.
    gain = pl.col("gap") + pl.col("weight") * margin.offset / result.objective.denominator
    top_rows = pl.DataFrame()
    for rows in iter_comparison_ledger_frames(result, [rival]):
        if top_rows.width:
            rows = pl.concat([top_rows, rows])
        top_rows = rows.sort(gain, descending=True, maintain_order=True).head(int(margin.records_to_drop))
    return top_rows


def attach_comparison_data(result: Comparison, data: Any, options: DataOptions, weights: Any) -> Comparison:
    if result.target is not None:
        raise InputError(_("The weights from target= are not saved. For the ledger, run compare again."))
    if result.long is not None and result.data.pivot is None:  # saved by an earlier release
        name_column, value_column = result.long
        data, _candidates = align_candidates(
            data, value_column, list(result.key), name_column, allow_absent_labels(options)
        )
    scorer = restore_scorer(result, result.actual or PLACEHOLDER_OUTCOME, result.predicted, data, options, weights)
    return result._attach_source(scorer, scorer.bound_objective.table.paths)
