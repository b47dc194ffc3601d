"""The drivers that predict, propagate, sample and differentiate."""
