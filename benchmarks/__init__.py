"""Scripts that measure what the docs report. Run them from the repository's root, and nothing else meanwhile."""
