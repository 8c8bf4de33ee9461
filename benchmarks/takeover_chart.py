"""Draws the share of requests that the small model answered against the requests seen, as SVG."""

import itertools
import statistics

from tunelathe.report.charts import Axis

WINDOW = 250
LEFT, RIGHT, TOP, BOTTOM = 50, 700, 50, 250


def draw(answered, promotions, alarm):
    """`answered` has each request's outcome. The others are counts of requests."""
    x = Axis.covering(0, len(answered), LEFT, RIGHT)
    y = Axis.covering(0, 100, BOTTOM, TOP)
    edges = sorted({*range(0, len(answered), WINDOW), *promotions, alarm, len(answered)})
    points = []
    for start, end in itertools.pairwise(edges):
        height = y.at(100 * statistics.fmean(answered[start:end]))
        points += [f"{x.at(start)},{height}", f"{x.at(end)},{height}"]
    parts = [text(LEFT, 18, "Requests answered by the small model", "start")]
    for tick in y.ticks:
        parts += [
            line(LEFT, RIGHT, y.at(tick), y.at(tick), "#ddd"),
            text(LEFT - 6, y.at(tick) + 4, f"{tick:g}%", "end"),
        ]
    parts += [text(x.at(tick), BOTTOM + 18, f"{tick:,.0f}") for tick in x.ticks]
    parts.append(text((LEFT + RIGHT) / 2, BOTTOM + 38, "Requests seen"))
    marks = {at: f"version {number}" for number, at in enumerate(promotions, 1)} | {alarm: "alarm"}
    for at, name in marks.items():
        parts += [line(x.at(at), x.at(at), TOP - 4, BOTTOM, "#999"), text(x.at(at), TOP - 8, name)]
    parts.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="#1f6feb" stroke-width="2"/>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 300" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="730" height="300" fill="white"/>', *parts, "</svg>\n"])


def line(x1, x2, y1, y2, colour):
    return f'<line x1="{x1}" x2="{x2}" y1="{y1}" y2="{y2}" stroke="{colour}"/>'


def text(x, y, words, anchor="middle"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'
