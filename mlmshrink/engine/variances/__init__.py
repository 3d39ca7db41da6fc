"""The posterior of the variance parameters, which groups' intervals average over."""
