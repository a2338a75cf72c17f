"""What a run will need, and whether it can start, before any weights are loaded."""
