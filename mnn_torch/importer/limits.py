"""How much a file may ask of the importer. Real models stay far below each of these."""

MAX_RANK = 9
"""MNN's own limit."""

MAX_ELEMENTS = 2**31 - 1
"""In any tensor at the probe's sizes: MNN counts elements in an int32."""

MAX_CONSTANT_ELEMENTS = 2**26
"""In a tensor that ops compute from constants alone, beyond the size of those constants."""

MAX_RANDOM_WEIGHTS = 2**29
"""Drawn in all, for a file whose weights were stripped."""

FOLD_ELEMENTS = 2**20
"""A larger constant is computed on each call instead of being kept."""

FOLD_BUDGET = 2**27
"""The work that folding may take in all, counted in elements. Past it only short constants are folded."""

SHORT_ELEMENTS = 64
"""The longest tensor that is followed as Python numbers."""

MAX_NESTING = 16
"""Subgraphs within subgraphs."""

MAX_SUBGRAPH_IMPORTS = 128
"""Of any one subgraph: once for each op that uses it, and again when a loop's variables change kind."""
