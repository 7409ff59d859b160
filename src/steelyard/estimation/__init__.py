"""Fit a model, and verify a fit."""
