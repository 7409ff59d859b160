"""Inverse prediction and checks of calibration standards."""
