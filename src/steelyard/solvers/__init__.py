"""Propose a point and multipliers. Nothing here decides a status."""
