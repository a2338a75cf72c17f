"""Types, protocols, options and errors that every other package shares. No torch."""
