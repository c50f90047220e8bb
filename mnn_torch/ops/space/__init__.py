"""Operators that trade resolution for channels or for batch entries."""
