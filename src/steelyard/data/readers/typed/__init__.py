"""Conversion of columns that declare a data type: arrays in memory, Parquet and JSON."""
