"""MNN's operators as functions and modules."""
