"""All tuning: faster ways to the numbers that the graph defines. Nothing here is stored with a model."""
