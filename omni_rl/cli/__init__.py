"""The omni-rl command."""
