"""Joining the formula layer to the engine: from a design and its rows to a fitted state."""
