"""Resize and Interp."""
