"""The scatter of unweighted standards as a linear function of the signal, as in ISO 11843-2.

It is estimated by pseudo-likelihood, with each residual's variance corrected for the fit (Carroll and Ruppert, 1988).
"""

import numpy as np

from steelyard.data.table import Array
from steelyard.results.calibration import VarianceFunction
from steelyard.tolerances import MIN_RESIDUAL_SHARE
lazy from steelyard.inference.score_covariance import factorize_covariance

# Critical values of the likelihood ratio, which is χ² with one degree of freedom.
CONCLUSIVE_LIKELIHOOD_RATIO = 6.63  # 1%
_GROWTH_LIKELIHOOD_RATIO = 0.71  # one-sided 20%: growth is the usual case, and a few standards give little power
_MIN_GROWTH_DOF = 10  # with fewer, a false positive would nearly double the interval's width
_MIN_RESIDUAL_DOF = 6
_MIN_DOF = 4
_SD_RATIOS = np.geomspace(1e-3, 1e3, 61)  # of the highest signal to the lowest; the middle one is 1


def fit_variance_function(
    signals: Array, design: Array, counts: Array, squares: Array, growth_threshold: float = _GROWTH_LIKELIHOOD_RATIO
) -> VarianceFunction | None:
    """Return None unless a constant variance is rejected.

    Each array has a row per distinct input: the fitted value, the gradient in coordinates in which the Gram matrix
    is the identity, the number of records, and their sum of squared residuals. `growth_threshold` is the critical
    likelihood ratio for a variance that grows with the signal's magnitude.
    """
    leverages, residual_dof = np.vecdot(design, design), counts.sum() - design.shape[1]
    if residual_dof < _MIN_RESIDUAL_DOF or not np.ptp(signals) > 0 or not squares.sum() > 0:
        return None
    positions = (signals - signals.min()) / np.ptp(signals)
    variances = (1 + np.outer(_SD_RATIOS - 1, positions)) ** 2
    covariances = (design.T * (variances * counts)[:, None]) @ design
    residual_variances = variances * (1 - 2 * leverages) + np.vecdot(design @ covariances, design)
    is_informative = 1 - leverages > MIN_RESIDUAL_SHARE
    residual_variances, counts = residual_variances[:, is_informative], counts[is_informative]
    scales = (squares[is_informative] / residual_variances).sum(axis=1) / counts.sum()
    deviances = counts.sum() * np.log(scales) + np.log(residual_variances) @ counts
    best = np.nan_to_num(deviances, nan=np.inf).argmin()
    is_growing = (_SD_RATIOS[best] > 1) == (signals.max() >= -signals.min())
    threshold = growth_threshold if is_growing and residual_dof >= _MIN_GROWTH_DOF else CONCLUSIVE_LIKELIHOOD_RATIO
    likelihood_ratio = deviances[len(_SD_RATIOS) // 2] - deviances[best]
    if not likelihood_ratio > threshold:
        return None
    # The larger standard deviation rests on 1/leverage records, in the Fisher information of the two ends' logarithms.
    shares = np.array([1 - positions, _SD_RATIOS[best] * positions]) / np.sqrt(variances[best])
    shares = shares[:, is_informative]
    noisy_end = int(_SD_RATIOS[best] > 1)
    end_dof = 1 / np.linalg.pinv((shares * counts * (1 - leverages[is_informative])) @ shares.T)[noisy_end, noisy_end]
    return VarianceFunction(
        signals=[float(signals.min()), float(signals.max())],
        sds=(np.sqrt(scales[best]) * np.array([1, _SD_RATIOS[best]])).tolist(),
        factor=factorize_covariance(scales[best] * covariances[best]).tolist(),
        # the scatter at a signal is estimated mostly from the nearest records
        dof=float(np.clip(end_dof, _MIN_DOF, residual_dof / 3)),
        is_conclusive=bool(likelihood_ratio > CONCLUSIVE_LIKELIHOOD_RATIO),
    )


def evaluate_variance_function(function: VarianceFunction, signals: Array) -> Array:
    """Return the standard deviation at each signal. Beyond the standards it may grow, but does not shrink."""
    (low, high), (low_sd, high_sd) = function.signals, function.sds
    return np.asarray(np.maximum(low_sd + (high_sd - low_sd) * (signals - low) / (high - low), min(function.sds)))
