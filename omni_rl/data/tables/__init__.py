"""Finding and opening tables of any format, as rows that are read one at a time."""
