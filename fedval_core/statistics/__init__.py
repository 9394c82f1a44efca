"""Statistics as plain functions of sums."""
