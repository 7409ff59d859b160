"""Map a function over blocks of records, and reduce the results."""
