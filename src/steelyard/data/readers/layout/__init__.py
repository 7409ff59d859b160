"""Locate the header and the records in a grid of cells."""
