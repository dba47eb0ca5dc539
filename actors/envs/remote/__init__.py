"""Environments that live on GitHub: naming one, pinning its commit, and keeping its files."""
