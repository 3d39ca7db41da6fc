"""Cluster-robust errors: what each independent cluster says of the coefficients."""
