"""Immutable results and their saved form. `registry` connects them to the layers above."""
