"""The posterior of a generalized model, by Hamiltonian steps in all parameters and effects at once.

A normal approximation chooses the coordinates and the metric, and has no part in the target. Many
short chains, the *walkers*, move as one batch, and so share their tuning and Python's overhead.
"""
