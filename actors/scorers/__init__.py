"""Scorers that work with any environment, because they read only records."""
