"""Analyses: generators that yield queries and return findings."""
