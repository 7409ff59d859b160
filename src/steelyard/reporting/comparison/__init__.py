"""Text and figures for comparisons."""
