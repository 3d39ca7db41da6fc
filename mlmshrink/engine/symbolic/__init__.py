"""Formulas that can be differentiated, and evaluated over rows without being compiled.

A family writes its log-likelihood once, as an `Expression`. Every derivative comes from that.
"""
