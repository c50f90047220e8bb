"""The shortcut: a second, quicker version of a model's code, for eager calls that nothing is watching.

``rewrites`` derives it from the graph, with the functions in ``forms``. ``snapshot`` tells whether the layers
are still the ones that it was derived from, and whether anything would notice that it passes over them.
"""
