"""Agents that own their loop: a function or a program, whose model calls come back through the engine.

- `agent` has the policy, and `context` and `prompts` what an agent is given.
- `gateway` is the HTTP server, and `apis` reads its requests and writes its replies.
- `session` takes one episode's requests onto the model path. `history` and `stored` know its earlier ones.
- `programs` prepares a command, `presets` the known ones, and `processes` runs it under a `supervisor`.
"""
