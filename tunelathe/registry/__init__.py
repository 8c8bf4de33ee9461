"""Turns results into versions, and finds and opens the version that a name means."""
