"""The whole options of each command. Importing these does not import torch."""
