"""Clusters: each places a learner and a sampler and moves weights between them."""
