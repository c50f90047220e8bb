"""Helpers that know nothing of operators or models."""
