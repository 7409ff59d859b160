"""An objective over a design."""
