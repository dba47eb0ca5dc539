"""Environments: how they are loaded, and the built-in ones."""
