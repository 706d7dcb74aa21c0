"""Measurements of fedad's speed and memory. Run them from the repository's root."""
