"""Environments: each runs one episode of a task with a policy."""
