"""The release's number, which stored files and caches record."""

__version__ = "0.1.0"
