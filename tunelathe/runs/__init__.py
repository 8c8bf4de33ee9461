"""Takes a run or an evaluation from its checks to its end, and brings results out of the store."""
