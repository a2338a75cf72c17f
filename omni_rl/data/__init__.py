"""Turning files into lazy sequences of tasks. The modules here read a row's cells."""
