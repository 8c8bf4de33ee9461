"""Cached HTTP downloads, and archives."""
