"""Reads a hospital's export, as it is, into the study's variables."""
