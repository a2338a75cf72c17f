"""Data sets: each plugin turns files into lazy sequences of tasks."""
