"""Int8 layers."""
