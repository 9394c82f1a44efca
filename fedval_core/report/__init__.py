"""Renderings of a stored result."""
