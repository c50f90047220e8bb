"""Quicker ways for plain calls of the core operators on the CPU, which ask for them through ``tuned``."""
