"""The kinds of step in a plan. Each writes its own kernel, for the very sizes that it has."""
