"""Decides whether a run is fit to ship."""
