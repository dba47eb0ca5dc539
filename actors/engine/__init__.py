"""The actors and what joins them.

Read in this order: `runtime` (the entry points), `run` (admission and groups), `environment` (an episode's
loop), `stages` and `slots` (limits, deadlines and channels), `scoring`, `recorder`.
"""
