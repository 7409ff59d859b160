"""Objectives that are not convex in the parameters."""
