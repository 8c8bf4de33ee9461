"""Finds texts that are to be forgotten, and takes the rows that hold them out of sources and request logs."""
