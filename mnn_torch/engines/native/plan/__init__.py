"""What to run, in which order and where in memory."""
