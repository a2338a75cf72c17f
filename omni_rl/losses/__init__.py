"""Losses: each maps target log-probabilities to a sum."""
