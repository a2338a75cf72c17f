"""The time and memory of one GRPO step, beside ms-swift's. `make bench` runs it."""
