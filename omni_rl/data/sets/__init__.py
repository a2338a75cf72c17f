"""The data= choices, and what the sets of questions or of conversations share."""
