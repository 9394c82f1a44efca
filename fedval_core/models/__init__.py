"""Risk models as data, and the built-in catalogue."""
