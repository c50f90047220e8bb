"""The strided copies and loops of static models."""
