"""The statsmodels classes, whose methods only delegate; their summary; saving."""
