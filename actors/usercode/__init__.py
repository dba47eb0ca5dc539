"""Importing users' files, each with its own neighbours."""
