"""Learns from rewards: samples a group of replies for each prompt, and moves towards the better ones."""
