"""Design matrices, their scaling and linear constraints."""
