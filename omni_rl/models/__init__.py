"""What every model family offers: its options, its prompts and its dimensions."""
