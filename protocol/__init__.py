"""What every part of episode-actors agrees on: records, interfaces, chat types and errors. No I/O.

Users import these names from `actors`; this package's own layout is not public.
"""

__version__ = "0.1.0"

IS_EPISODE_ACTORS = True
"""`protocol` is a common file name. This is how `actors` knows that it did not import somebody else's."""
