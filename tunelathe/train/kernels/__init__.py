"""Attention, MLP and output layers that compute transformers' numbers faster or in less memory."""
