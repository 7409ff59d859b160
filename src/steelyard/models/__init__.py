"""Model parsing, named curves and prediction."""
