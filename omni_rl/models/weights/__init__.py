"""A model's files: reading and naming tensors, merging adapters, and exporting."""
