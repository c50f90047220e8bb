"""Changing an imported model's layers."""
