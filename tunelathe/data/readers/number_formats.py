"""Shows a number as a spreadsheet does under one of its number formats."""

import decimal
import functools
import re

_TOKEN = re.compile(r'"[^"]*"|\[[^]]*]|[\\_*].|[#0][#0,]*(?:\.[#0]+)?|.', re.S)
_DIGITS = re.compile(r"([#,]*[0,]*)(?<!,)(?:\.(0*)(#*))?")
_DIGITS_KEPT = 400  # more than any float has before its point


def shown_number(value: float, number_format: str) -> str | None:
    """The text that a cell shows. None for a format that cannot be followed, such as a fraction's."""
    sections = _sections(number_format)
    if not sections:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    has_own_sign = value < 0 and len(sections) > 1
    tokens = sections[1] if has_own_sign else sections[0]
    places = [at for at, token in enumerate(tokens) if token[0] in "#0"]
    has_condition = any(token.startswith(("[<", "[>", "[=")) for token in tokens)
    digits = _DIGITS.fullmatch(tokens[places[0]]) if len(places) == 1 else None
    if digits is None or has_condition or "?" in tokens:
        return None
    leading, needed, optional = digits.groups("")
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP, prec=_DIGITS_KEPT):
        number = decimal.Decimal(f"{abs(value):.15g}") * (100 if "%" in tokens else 1)
        whole, _, decimals = f"{number:.{len(needed + optional)}f}".partition(".")
    whole = f"{int(whole):0{leading.count('0')}{',' if ',' in leading else ''}d}"
    decimals = decimals.rstrip("0").ljust(len(needed), "0")
    sign = "-" if value < 0 and not has_own_sign else ""
    before = "".join(map(_literal, tokens[: places[0]]))
    after = "".join(map(_literal, tokens[places[0] + 1 :]))
    return f"{sign}{before}{whole}{'.' if decimals else ''}{decimals}{after}".strip()


@functools.lru_cache(maxsize=256)
def _sections(number_format: str) -> list[list[str]]:
    """The tokens for positive and negative numbers. There are none where the number is read in full."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    is_scientific = any(token in "Ee" for token in sections[0])
    if is_scientific or not any(token[0] in "#0?" for token in sections[0]):
        return []
    return [tokens for tokens in sections[:2] if tokens != ["@"]]


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency, then its locale
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # a colour, or padding
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')
