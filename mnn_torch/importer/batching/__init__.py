"""Deciding what a model does when the first axis of an input is longer than the file's 1.

``trace`` follows that axis through the graph, and asks ``rules`` whether each call keeps its positions apart.
``evidence`` says what a call shows about the axis, ``repairs`` makes constants follow the batch, and
``readings`` draws the conclusion for one set of enlarged inputs. ``plan`` gathers those.
"""

from .plan import Batching, BatchPlan, plan_batches, sample_inputs
from .readings import Reader

__all__ = ["BatchPlan", "Batching", "Reader", "plan_batches", "sample_inputs"]
