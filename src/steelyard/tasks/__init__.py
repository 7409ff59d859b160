"""Task files: commands stored as TOML."""
