"""What a fit says of its groups: variances, ICCs, BLUPs, shrinkage and predictions."""
