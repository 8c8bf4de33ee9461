"""Asks a model, whether it is loaded here or answers at an endpoint."""
