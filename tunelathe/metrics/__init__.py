"""Scores one reply against its answer."""
