"""Inference engines: one module for each backend, behind the protocols in `protocol`."""
