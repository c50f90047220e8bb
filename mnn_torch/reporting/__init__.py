"""Describing models to their users."""
