"""The chat that every contender plays: 8 turns of 200 characters each way. It imports nothing."""

TURNS = 8
USER = ("The environment has looked at your move, and here is what it has to tell you. " * 3)[:200]
