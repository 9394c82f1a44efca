"""Turns a site's patients into the sums that queries ask for."""
