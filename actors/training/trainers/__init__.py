"""Adapters for trainers that ask for episodes themselves, in place of taking them from a feed."""
