"""Optimality checks. They do not depend on how a point was found."""
