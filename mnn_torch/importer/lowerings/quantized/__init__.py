"""The ops that take or give integers explicitly."""
