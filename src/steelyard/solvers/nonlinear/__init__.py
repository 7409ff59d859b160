"""Local and multistart solvers for nonlinear models."""
