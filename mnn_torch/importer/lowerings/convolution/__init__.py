"""Convolutions, and other ops on sliding patches."""
