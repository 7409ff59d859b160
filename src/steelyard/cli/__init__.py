"""The command line: click commands built from `steelyard.api`."""
