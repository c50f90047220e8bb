"""Models whose activations are integers too: what runs in int8, and how its layers map to records."""
