"""What a run is, apart from who schedules it: the graph of steps, their keys, and the record of what happened."""
