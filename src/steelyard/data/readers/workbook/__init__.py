"""Reader for Excel and OpenDocument workbooks."""
