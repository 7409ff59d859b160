"""Covariances, critical values and intervals."""
