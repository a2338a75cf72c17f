"""Algorithms: each says what a step trains on and how it is weighted."""
