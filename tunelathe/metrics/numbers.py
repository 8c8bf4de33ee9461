"""Finds the number that a worked answer ends in, in plain text or LaTeX."""

import re
import unicodedata
from fractions import Fraction

_SIGN = r"(?:(?<![\w)}])-\$?)?"
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,99}(?!\d)(?:\.\d{1,99})?|\d{1,999}(?:\.\d{1,99})?|(?<![\w.])\.\d{1,99})"
_NUMBER = _SIGN + _DIGITS + r"(?:[eE][-+]?\d{1,3}\b|/-?(?=[0.]*[1-9])\d{1,99}(?:\.\d{1,99})?(?![\d/]|[.,]\d))?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_OPERAND = rf"\s?(?:{_GROUP}|\w)"
_FACTOR = rf"\\frac{_OPERAND}{_OPERAND}|\\sqrt(?:\[\d\])?{_OPERAND}|\\pi\b|(?<=\d)\^{_OPERAND}"
_FORMULA = rf"{_SIGN}{_DIGITS}?(?:{_FACTOR})+(?:/\d+)?"
_VALUE = re.compile(f"(?P<formula>{_FORMULA})|{_NUMBER}")
_BOX = re.compile(rf"\\(?:boxed|fbox)\s*({_GROUP})")

_TERM = r"\s?(?:\{\s*(-?\d{0,99}\.?\d{1,99})\s*\}|(\d))"
_LATEX_FRACTION = re.compile(rf"(?:(?<![\d.])(\d{{1,99}}) ?)?\\frac{_TERM}{_TERM}(?!\\(?:pi|sqrt))")
_VULGAR_FRACTION = re.compile(r"(?:(\d{1,99}) ?)?([\u00bc-\u00be\u2150-\u215e])")
_GAP = "[ \u00a0\u2009\u202f'\u2019]"
_CENTS = r"(?:[.,]\d{1,99})?"
_OTHER_SPELLINGS = re.compile(
    r"(?<!\d)(?<!\d[.,/])(?:"
    rf"(?P<spaced>[1-9]\d{{0,2}}(?:{_GAP}\d{{3}}){{1,99}}{_CENTS})"  # 12 000,50
    r"|(?P<dotted>[1-9]\d{0,2}(?:(?:\.\d{3}){1,99},\d{1,99}|(?:\.\d{3}){2,99}))"  # 1.234,56 and 1.234.567
    r"|(?P<lakhs>[1-9]\d?(?:,\d\d){1,99},\d{3}(?:\.\d{1,99})?)"  # 1,00,000
    r"|(?P<comma>(?![1-9]\d{0,2},\d{3}(?!\d))\d{1,99},\d{1,99})"  # 9,75 and 0,750, but not 1,750
    r")(?![.,]?\d)"
)
_FROM_FULL_WIDTH = {ord(character) + 0xFEE0: character for character in "0123456789.-/#"}
_RESPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        ("\u2212", "-"),
        (r"\\[dtcs]frac", r"\\frac"),
        (r"(?<=\d)(?:\{,\}(?=\d)|,\\[,!](?=\d{3})|\uff0c(?=\d{3}(?!\d)))", ","),
        (r"(?<=\d)(?:\\[,!;: ] ?|~)(?=\d{3})", " "),
        (r"(?<=\d) ?(?:\\over|[/\u2044]) ?(?=\d)", "/"),
        (r"(?<=[A-Za-z}])\^(?:\d|\{\d\})|\^\{?\\circ\}?", ""),  # of a unit, as in cm^2
    )
]

# What a model that runs on past its answer begins a question of its own with.
_ASKING = r"(?:Q|Question|Problem|Exercise|Instruction|User|Human)(?: \d+)?\**"
_NEW_QUESTION = re.compile(rf"(?i:^[#* \t]{{0,9}}{_ASKING}:|^[#*]{{1,6}} ?{_ASKING}\s*$)|\b{_ASKING}:", re.M)
# A line that states a result in words, as a sum's, or as a number alone that begins no list.
_CONCLUSION = re.compile(
    r"\b(?:answer|result|so|thus|therefore|hence|(?:it|that|total) (?:is|makes)|in (?:total|all)|altogether|left)\b"
    r"|\d\)? ?= ?\W?\d|^(?:A:)?(?!\W*1[.)](?!\d))[\W\d]+$",
    re.I,
)
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)\s*([^\n#]*)")
_BEFORE_RESULT = re.compile(r"\W*(?:(?:the )?(?:final )?(?:answer|result)(?: is)?\W*)?(?:\\boxed\{)?", re.I)
_NUMBERED_HEADING = re.compile(
    r"\W*(?:\d+(?:\.\d+)*[.):]\W+\w|\d(?:\.\d)*(?:[.)]\W*$| +[-\u2013\u2014] +[^\W\d]|\W+[A-Z][a-z]))"
)
_WORD = re.compile(r"[^\W\d]{2}")


def final_number_of(text: str) -> Fraction | str | None:
    r"""A text's result: the first that GSM8K's `####` marks, else the last in the last `\boxed{}`, else the last.

    A fraction is one number. So is a root, a power or a multiple of pi, which is compared as it is written.
    """
    text = _up_to_new_question(text.translate(_FROM_FULL_WIDTH))
    marked = _marked_values(text)
    # With words after it, a marked number may be a heading, as in `#### 3 boxes`, unless it ends a problem's working.
    before, _, after = text.partition("####")
    ends_working = (re.search(r"\d", before) or "?" in after) and not _BOX.search(after)
    results = [value for value in marked if ends_working or not _WORD.search(value.string, value.end())]
    boxed = _values("".join(_BOX.findall(text)[-1:]))
    values = results[:1] or boxed or marked[:1] or _values(text)
    if not values:
        return None
    if values[-1]["formula"]:
        return re.sub(r"\{(\w)\}|\s", r"\1", values[-1][0])
    above, _, below = re.sub("[,$]", "", values[-1][0]).partition("/")
    return Fraction(above) / Fraction(below or 1)


def _up_to_new_question(text: str) -> str:
    """The text before any question that follows a result."""
    start = 0
    for question in _NEW_QUESTION.finditer(text):
        part = text[start : question.start()]
        lines = [line for line in part.splitlines() if re.search(r"\d", line)]
        if lines and (_marked_values(part) or _BOX.search(part) or _CONCLUSION.search(lines[-1])):
            return text[: question.start()]
        start = question.end()
    return text


def _marked_values(text: str) -> list[re.Match[str]]:
    """The numbers that stand right after `####`. A Markdown heading has words there, or its own number."""
    marked = []
    for line in _AFTER_HASHES.findall(text):
        for value in _values(line)[:1]:
            is_first = _BEFORE_RESULT.fullmatch(value.string, 0, value.start())
            if is_first and not _NUMBERED_HEADING.match(line):
                marked.append(value)
    return marked


def _values(text: str) -> list[re.Match[str]]:
    for pattern, spelling in _RESPELLINGS:
        text = pattern.sub(spelling, text)
    text = _OTHER_SPELLINGS.sub(_with_point, text)
    text = _VULGAR_FRACTION.sub(_from_vulgar, _LATEX_FRACTION.sub(_from_latex, text))
    return list(_VALUE.finditer(re.sub(r"(?<![\w-])--(?=\d+/)", "", text)))


def _with_point(found: re.Match[str]) -> str:
    """A number without separators between its thousands, and with a point before its decimals."""
    separator = {"spaced": _GAP, "dotted": r"\.", "lakhs": ",", "comma": "^"}[str(found.lastgroup)]
    return re.sub(separator, "", found[0]).replace(",", ".")


def _from_latex(found: re.Match[str]) -> str:
    whole, *terms = found.groups()
    above, below = map(Fraction, filter(None, terms))
    return f"{int(whole or 0) + above / below} " if below else found[0]


def _from_vulgar(found: re.Match[str]) -> str:
    return f"{int(found[1] or 0) + Fraction(unicodedata.normalize('NFKC', found[2]).replace(chr(0x2044), '/'))} "
