"""The actors and what joins them.

Read in this order: `runtime` (the entry points), `run`, `admission`, `group`, `environment` (an episode's
loop), `stages` and `slots` (limits, deadlines and channels), `scoring`, `recorder`. The rest serves those.
"""
