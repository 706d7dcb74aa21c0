"""Batches, the client and server pair, aggregation and the round loop."""
