"""Estimators and a scorer for scikit-learn."""

from importlib.util import find_spec

from steelyard.i18n import _, translate

if find_spec("sklearn") is None:
    raise ImportError(translate(_("steelyard.sklearn needs scikit-learn. Install it with: pip install scikit-learn")))

from steelyard.sklearn.estimators import Classifier, Regressor
from steelyard.sklearn.scoring import scorer

__all__ = ["Classifier", "Regressor", "scorer"]
