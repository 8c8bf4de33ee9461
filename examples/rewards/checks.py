"""The rewards of recipe.yaml."""

MOST_WORDS = 12


def is_brief(reply, answer, row):
    """Full marks for a whole sentence of a few words, and fewer the longer it runs."""
    words = len(reply.split())
    is_sentence = words >= 3 and reply.rstrip().endswith((".", "!", "?"))
    return is_sentence * min(1, MOST_WORDS / max(words, 1))


def tells_of_its_topic(reply, answer, row):
    """Without this, "Can you help?" would get full marks, and so would asking the question back."""
    return float(row["topic"] in reply.lower() and "?" not in reply)
