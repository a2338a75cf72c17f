"""The training loop, and the other jobs that commands run."""
