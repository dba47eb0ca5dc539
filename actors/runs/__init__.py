"""Run directories: writing them, reading them back, and summing them up."""
