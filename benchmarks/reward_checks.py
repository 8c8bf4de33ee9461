"""The rewards of benchmarks.rewards."""

import zlib


def is_one_question(reply, answer, row):
    """Half for ending in a question mark, and half for being one sentence of at least four words."""
    text = reply.strip()
    is_one_sentence = len(text.split()) >= 4 and not any(mark in text[:-1] for mark in ".!?\n")
    return (text.endswith("?") + is_one_sentence) / 2


def varies(reply, answer, row):
    """A number that differs between replies, and costs nothing."""
    return zlib.crc32(reply.encode()) / 2**32
