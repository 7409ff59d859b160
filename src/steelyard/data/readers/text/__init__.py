"""Reader for delimited text."""
