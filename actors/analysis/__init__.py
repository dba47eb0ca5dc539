"""Questions about recorded runs: comparing, rescoring, replaying and forking them."""
