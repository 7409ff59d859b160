"""Text and figures for scores."""
