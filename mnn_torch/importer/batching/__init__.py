"""Deciding what a model does when the first axis of an input is longer than the file's 1."""

from .plan import BatchPlan, plan_batches, sample_inputs

__all__ = ["BatchPlan", "plan_batches", "sample_inputs"]
