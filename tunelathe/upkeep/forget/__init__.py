"""Erases rows from a store, from this machine's home and from request logs. `erasure.py` has the order of the work."""
