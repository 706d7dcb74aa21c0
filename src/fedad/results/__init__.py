"""Metrics, the run folder, and reports on stored runs. Nothing here imports torch."""
