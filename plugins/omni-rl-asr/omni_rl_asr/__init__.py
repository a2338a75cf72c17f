"""Speech recognition for omni_rl: a data set and a reward."""
