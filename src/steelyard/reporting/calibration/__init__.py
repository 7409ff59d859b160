"""Text and figures for calibrations."""
