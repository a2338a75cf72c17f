"""Model families: rendering, features, the packed forward pass and weight names."""
