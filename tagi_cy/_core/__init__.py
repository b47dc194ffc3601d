"""What every model shares: the protocol, layers compiled to a plan, training and propagation."""
