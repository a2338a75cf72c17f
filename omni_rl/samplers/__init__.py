"""Samplers: each continues prompts."""
