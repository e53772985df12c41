"""Draws a row of a report as SVG."""

import math
from html import escape
from textwrap import shorten
from typing import Any

from harness import figure, ratio, spread

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c564b", "#777777", "#222222"]
COLOURS += ["#b00020", "#7f9a00", "#1a237e"]
WIDTH = 900
LINE = 22


def svg(height: float, title: str, parts: list[str]) -> str:
    size = f'viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}><title>{escape(title)}</title>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "black") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def line(points: list[tuple[float, float]], colour: str) -> str:
    return f'<polyline fill="none" stroke="{colour}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'


def bars(row: dict[str, Any]) -> str:
    """A bar for each median, and a line from the lowest sample to the highest."""
    left, room = 230, 290
    largest = max((max(it["samples"]) for it in row["results"].values() if "samples" in it), default=0)
    scale = room / largest if largest > 0 else 0
    parts = []
    for number, (name, result) in enumerate(row["results"].items()):
        top = number * LINE
        parts.append(text(left - 8, top + 15, name, "end"))
        if "absent" in result:
            why = text(left, top + 15, shorten(f"absent: {result['absent']}", 100), colour="#666666")
            parts.append(f"<g><title>{escape(result['absent'])}</title>{why}</g>")
            continue
        median, samples, colour = result["median"], result["samples"], "#b8b8b8" if number else COLOURS[5]
        parts.append(
            f'<rect x="{left}" y="{top + 3}" width="{max(median, 0) * scale:.1f}" height="16" fill="{colour}"/>'
        )
        parts.append(line([(left + max(end(samples), 0) * scale, top + 11) for end in (min, max)], "black"))
        words = f"{figure(median)} {row['unit']} {spread(samples)}"
        parts.append(text(left + room + 8, top + 15, words))
        if "ratio" in result:
            parts.append(text(WIDTH, top + 15, f"× {ratio(result['ratio'])}", "end"))
    return svg(len(row["results"]) * LINE, row["title"], parts)


def ticks(largest: float) -> list[float]:
    """Round numbers, from 0 to at least that."""
    largest = largest if largest > 0 else 1
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= largest)
    return [step * number for number in range(math.ceil(largest / step) + 1)]


def curves(row: dict[str, Any]) -> str:
    """A line for each sample, in its contender's colour."""
    left, right, top, bottom = 70, 660, 30, 330
    contenders = row["plot"]["lines"]
    points = [point for lines in contenders.values() for one in lines for point in one]
    across, up = (ticks(max((point[axis] for point in points), default=0)) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        return left + x / across[-1] * (right - left), bottom - y / up[-1] * (bottom - top)

    parts = [text(left, 16, row["unit"]), text((left + right) / 2, bottom + 38, row["plot"]["across"], "middle")]
    for y in up:
        parts.append(line([place(0, y), place(across[-1], y)], "#dddddd"))
        parts.append(text(left - 6, place(0, y)[1] + 4, figure(y), "end"))
    parts += [text(place(x, 0)[0], bottom + 18, figure(x), "middle") for x in across]
    for number, (name, lines) in enumerate(contenders.items()):
        colour = COLOURS[number % len(COLOURS)]
        parts += [line([place(*point) for point in one], colour) for one in lines]
        parts.append(text(right + 20, top + 10 + number * LINE, f"— {name}", colour=colour))
    return svg(bottom + 48, row["title"], parts)
