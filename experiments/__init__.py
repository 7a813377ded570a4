"""The built-in experiments, one to a file. They are installed as `tformer.experiments`."""
