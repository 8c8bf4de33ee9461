"""Trains a classifier: a head on the frozen encoder, the whole encoder, or whichever the validation rows prefer."""
