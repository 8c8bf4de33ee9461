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
_RESPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        ("\u2212", "-"),
        (r"\\[dtcs]frac", r"\\frac"),
        (r"(?<=\d)(?:\{,\}|,?\\[,!])(?=\d{3})", ","),
        (r"(?<=\d) ?(?:\\over|[/\u2044]) ?(?=\d)", "/"),
        (r"(?<=[A-Za-z}])\^(?:\d|\{\d\})|\^\{?\\circ\}?", ""),  # of a unit, as in cm^2
    )
]


def final_number_of(text: str) -> Fraction | str | None:
    r"""A text's final number: the first after GSM8K's `####`, or else the last in the last `\boxed{}`, or else the
    last.

    A fraction is one number. So is a root, a power or a multiple of pi, which is compared as it is written.
    """
    _, marked, after = text.rpartition("####")
    values = (_values(after)[:1] if marked else []) or _values("".join(_BOX.findall(text)[-1:])) or _values(text)
    if not values:
        return None
    if values[-1]["formula"]:
        return re.sub(r"\{(\w)\}|\s", r"\1", values[-1][0])
    above, _, below = re.sub("[,$]", "", values[-1][0]).partition("/")
    return Fraction(above) / Fraction(below or 1)


def _values(text: str) -> list[re.Match[str]]:
    for pattern, spelling in _RESPELLINGS:
        text = pattern.sub(spelling, text)
    text = _VULGAR_FRACTION.sub(_from_vulgar, _LATEX_FRACTION.sub(_from_latex, text))
    return list(_VALUE.finditer(re.sub(r"(?<![\w-])--(?=\d+/)", "", text)))


def _from_latex(found: re.Match[str]) -> str:
    whole, *terms = found.groups()
    above, below = map(Fraction, filter(None, terms))
    return f"{int(whole or 0) + above / below} " if below else found[0]


def _from_vulgar(found: re.Match[str]) -> str:
    return f"{int(found[1] or 0) + Fraction(unicodedata.normalize('NFKC', found[2]).replace(chr(0x2044), '/'))} "
