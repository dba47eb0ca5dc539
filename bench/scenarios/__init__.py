"""One module for each scenario: a docstring, `run(repeats)` yielding figures, and perhaps `ON_REQUEST`.

A scenario that takes minutes or needs an extra sets `ON_REQUEST = True`, and runs only when it is named.
"""
