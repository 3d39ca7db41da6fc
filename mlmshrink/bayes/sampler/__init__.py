"""Markov chains for a smooth density of a few unbounded parameters, evaluated in batches.

A mixture is fitted to the density, starting from its peaks. Where it fits well, its proposals
are independent of the chain and are all evaluated at once. Otherwise Hamiltonian steps are used.
"""
