"""Branches, loops and experts."""
