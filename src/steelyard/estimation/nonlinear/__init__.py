"""Fit nonlinear models."""
