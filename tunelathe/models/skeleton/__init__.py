"""A model without its weights: every tensor's name, shape and type, read from headers or derived from a config."""
