"""Out-of-fold losses, for any fitting procedure."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.inference.dependence import RowFilter
from steelyard.resampling.folds import Folds

type LossFunction = Callable[[Block], Any]  # one array of losses per candidate
# Fits the candidates to the filtered rows. Returns their losses, and each refitted model's number of training records.
type FitFunction = Callable[[RowFilter], tuple[LossFunction, Sequence[int]]]


class CrossValidation(FrozenDataclass):
    folds: Folds
    loss_functions: dict[int, LossFunction]  # by fold index, for the non-empty folds
    candidate_count: int
    variance_inflation: float  # for overlapping training sets (Nadeau and Bengio, 2003)

    def compute_losses(self, block: Block) -> Array:
        """Return each row's losses under the fits of the fold that holds it out."""
        row_folds = self.folds.assign_rows(block)
        losses = np.empty((self.candidate_count, len(block)))
        for fold, loss_function in self.loss_functions.items():
            in_fold = row_folds == fold
            if in_fold.any():
                try:
                    losses[:, in_fold] = loss_function(block.take(in_fold))
                except InputError as error:
                    raise InputError(_("In cross-validation: {problem}", problem=error.text)) from None
        return losses


def cross_validate(dataset: Dataset, folds: Folds, fit: FitFunction, candidate_count: int) -> CrossValidation:
    """Call `fit` on the training rows of each non-empty fold."""
    fold_sizes = dataset.map_reduce(folds.count_rows)
    loss_functions: dict[int, LossFunction] = {}
    training_sizes: list[int] = []
    for fold in np.flatnonzero(fold_sizes).tolist():
        loss_functions[fold], sizes = fit(folds.make_training_filter(fold))
        training_sizes += sizes
    variance_inflation = float(1 + fold_sizes.sum() / np.mean(training_sizes))
    return CrossValidation(folds, loss_functions, candidate_count, variance_inflation)
