"""Backbones as named stages, the table branch, their fusion, and the cut."""
