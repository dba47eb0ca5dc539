"""The web viewer. Importing this package does not import Starlette.

- `store` finds runs and suites, and `index` reads one run incrementally. `outcomes` classifies its episodes,
  and `progress` tells how a run that is not finished stands.
- `run_views`, `listing`, `episode_views`, `comparisons`, `suites` and `feed` build each page's data.
- `transcript`, `markup`, `timeline` and `pictures` prepare one episode for reading.
- `matches` plays live games and races, in which `human` is a person's policy.
- `page` bundles the assets into one HTML page. `routes` and `match_socket` serve it, and `report` saves it
  with its data inside.
"""
