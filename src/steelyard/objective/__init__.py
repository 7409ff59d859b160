"""Losses, links, weights and aggregates."""
