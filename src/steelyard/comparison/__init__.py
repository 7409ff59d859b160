"""Rank candidates, and find what would change the winner."""
