"""Policies that work with any environment."""
