"""From command-line words to validated options, by Hydra and entry points."""
