"""Each benchmark prints a table beside its peers, from one run."""
