"""Tells whether a data set's texts are English."""

from collections import Counter
from collections.abc import Sequence

_MOST_TEXTS = 500
_MOST_CHARACTERS = 500
_LEAST_CONFIDENCE = 0.5
_LEAST_SHARE = 0.1
_FEWEST_TEXTS = 3
_NOT_COUNTED = ("und", "zxx", "pcm")
"""Unknown, no language, and Nigerian Pidgin, which short English requests are often taken for."""


def other_language(texts: Sequence[str]) -> str | None:
    """The code of the commonest language besides English, if a tenth of the texts that can be told are not English."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True, min_confidence=_LEAST_CONFIDENCE)
    spread = texts[:: len(texts) // _MOST_TEXTS + 1]
    found = Counter(identifier.classify(text[:_MOST_CHARACTERS])[0] for text in spread)
    others = Counter({code: count for code, count in found.items() if code not in ("en", *_NOT_COUNTED)})
    is_mixed = others.total() >= _FEWEST_TEXTS and others.total() > _LEAST_SHARE * (others.total() + found["en"])
    return others.most_common(1)[0][0] if is_mixed or others.total() > found["en"] else None
