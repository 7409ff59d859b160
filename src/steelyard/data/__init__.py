"""Read any table as blocks of rows, and write tables to files."""
