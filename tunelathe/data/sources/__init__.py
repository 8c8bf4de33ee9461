"""The kinds of source that need more than copying files."""
