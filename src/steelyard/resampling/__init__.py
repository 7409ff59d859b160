"""Folds and cross-validation. The fitting procedure is a callable, supplied by the caller."""
