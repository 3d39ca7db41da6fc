"""Models whose posterior is a formula, with a prior that is given or estimated."""
