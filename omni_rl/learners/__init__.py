"""Learners: each holds the weights and the optimizer."""
