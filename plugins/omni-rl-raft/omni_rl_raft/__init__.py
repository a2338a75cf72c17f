"""Reward-ranked fine-tuning for omni_rl: an algorithm and a loss."""
