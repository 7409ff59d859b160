"""Estimate the expected loss in future use."""
