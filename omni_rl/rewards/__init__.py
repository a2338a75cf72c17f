"""Rewards: each scores a trajectory."""
