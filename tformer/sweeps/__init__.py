"""Many runs of one experiment: choosing the trials, and training them."""
