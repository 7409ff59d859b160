"""Text and figures for risk estimates."""
