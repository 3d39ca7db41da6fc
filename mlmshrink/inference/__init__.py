"""Tests and intervals for the fixed effects."""
