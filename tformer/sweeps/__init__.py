"""Many runs of one experiment, and the report on them."""
