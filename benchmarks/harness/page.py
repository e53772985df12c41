"""A report as one HTML page, which needs no other file and no script."""

from html import escape
from typing import Any

from harness import VERDICTS, plots

STYLE = """
body { font: 15px/1.4 sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; background: white; color: black }
h2 { margin: 2em 0 0; border-bottom: 1px solid #ccc } h3 { font-size: 1em; margin: 1.5em 0 .2em }
p { margin: .2em 0 } svg { max-width: 100% } .yes { color: #00704f } .no { color: #b34700; white-space: pre-wrap }
"""
GUIDE = """A bar is the median, and its line runs from the lowest sample to the highest. The first bar is ours, and
× is our figure over that peer's."""


def section(row: dict[str, Any]) -> str:
    target = ""
    if row["target"]:
        verdict = VERDICTS[row["met"]]
        target = f'<p>Target: {escape(row["target"])}. Met: <b class="{verdict}">{verdict}</b>.</p>'
    return f"<h3>{escape(row['title'])}</h3>{target}{plots.bars(row)}{plots.curves(row) if 'plot' in row else ''}"


def render(report: dict[str, Any]) -> str:
    host = escape(", ".join(report["host"].values()))
    verdicts = [row["met"] for rows in report["benchmarks"].values() for row in rows if row["target"]]
    links = [f'<a href="#{name}">{name}</a>' for name in map(escape, report["benchmarks"])]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>solo5-nabla's benchmarks</title><style>{STYLE}</style><h1>solo5-nabla's benchmarks</h1>",
        f"<p>{verdicts.count(True)} of {len(verdicts)} targets are met. {GUIDE}</p><p>{' · '.join(links)}</p>",
    ]
    if report["quick"]:
        parts.append('<p class="no">These are the smallest sizes: they show that it works, not how fast.</p>')
    if report["failures"]:
        parts.append(f'<p class="no">Failed: {escape(", ".join(report["failures"]))}.</p>')
    for name, rows in report["benchmarks"].items():
        parts.append(f'<h2 id="{escape(name)}">{escape(name)}</h2>')
        parts.append(f"<p><code>{escape(report['commands'][name])}</code> on {host}</p>")
        if name in report["failures"]:
            parts.append(f'<p class="no">Failed: {escape(report["failures"][name])}</p>')
        parts += map(section, rows)
    return "\n".join([*parts, "</html>\n"])
