"""The libraries and methods that tagi_cy is measured against."""
