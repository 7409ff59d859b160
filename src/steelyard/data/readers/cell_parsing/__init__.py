"""Parse text cells as numbers, dates and labels."""
