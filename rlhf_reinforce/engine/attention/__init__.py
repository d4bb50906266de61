"""Attention over packed sequences, for prompts and training, and over a paged cache, for decoding."""
