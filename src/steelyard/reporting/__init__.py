"""Results to text, pages and images."""
