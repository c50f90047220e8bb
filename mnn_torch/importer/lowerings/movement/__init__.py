"""Constants, and ops that only move elements."""
