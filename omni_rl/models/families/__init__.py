"""The built-in model families. The entry points of `omni_rl.family` name them by `model_type`."""
