"""`data=asr`: clips with transcripts. Each corpus layout is read as a table of utterances."""
