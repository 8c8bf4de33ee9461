"""Measures models and engines: quality, fidelity and speed, each a step of its own."""
