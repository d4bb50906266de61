"""Writes completions: with a scheduler and a paged cache, or through `generate`."""
