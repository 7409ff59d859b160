"""The named losses and their registry."""
