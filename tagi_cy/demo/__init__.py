"""What the demonstrations compute: a borehole simulator, and the TAGI paper's experiment."""
