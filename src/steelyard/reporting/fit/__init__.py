"""Text and figures for fits."""
