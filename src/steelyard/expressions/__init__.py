"""The expression language: parsing, name resolution, formulas, constraints, units and evaluation."""
