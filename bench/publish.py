"""Turns the scoreboard's figures into the table of docs/speed.md and the README's chart."""

from pathlib import Path
from typing import NotRequired, TypedDict
from xml.sax.saxutils import escape

BEGIN, END = "<!-- scoreboard: written by bench/scoreboard.py -->\n", "<!-- end of scoreboard -->\n"
LABELS, BARS, ROW_HEIGHT = 330, 290, 20  # pixels


class Figure(TypedDict):
    case: str
    model: str
    bitmill: float
    peers: dict[str, float]
    limit: NotRequired[float]


class Run(TypedDict):
    hardware: str
    commit: str
    date: str
    versions: str
    figures: list[Figure]


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def ratio(figure: Figure) -> float | None:
    """To the fastest peer."""
    return figure["bitmill"] / max(figure["peers"].values()) if figure["peers"] else None


def in_order(run: Run) -> list[Figure]:
    return sorted(run["figures"], key=lambda figure: (figure["case"][:8], len(figure["case"]), figure["case"]))


def table(runs: dict[str, Run]) -> str:
    peers = list(dict.fromkeys(name for run in runs.values() for figure in run["figures"] for name in figure["peers"]))
    lines = [
        f"| On | Case | Model | bitmill | {' | '.join(peers)} | Ratio | Of the limit |",
        "|---|---|---|" + "---:|" * (len(peers) + 3),
    ]
    for kind, run in runs.items():
        for figure in in_order(run):
            theirs = [rate(figure["peers"][name]) if name in figure["peers"] else "" for name in peers]
            lead = ratio(figure)
            cells = [
                kind,
                figure["case"],
                figure["model"],
                rate(figure["bitmill"]),
                *theirs,
                f"{lead:.2f}" if lead else "",
                f"{figure['bitmill'] / figure['limit']:.0%}" if "limit" in figure else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for kind, run in runs.items():
        lines.append(f"- {kind}: {run['hardware']}; commit {run['commit']}, {run['date']}; {run['versions']}.")
    return "\n".join([*lines, ""])


def chart(runs: dict[str, Run]) -> str:
    """A bar for each row that has a peer, lost or won."""
    unit = BARS / max(ratio(figure) or 1 for run in runs.values() for figure in run["figures"])
    parts = []
    y = 0
    for run in runs.values():
        y += 2 * ROW_HEIGHT - 8
        top = y + 6
        title = f"{run['hardware']}: tokens a second, and times the fastest peer"
        parts.append(f'<text x="8" y="{y}" font-weight="bold">{escape(title)}</text>')
        for figure in in_order(run):
            if (lead := ratio(figure)) is None:
                continue
            y += ROW_HEIGHT
            end = round(LABELS + lead * unit, 1)
            colour = "#1f6feb" if lead >= 1 else "#cf222e"
            parts += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(figure["model"])}, {figure["case"]}</text>',
                f'<path d="M{LABELS} {y - 4}H{end}" stroke="{colour}" stroke-width="14"/>',
                f'<text x="{end + 6:.1f}" y="{y}">{rate(figure["bitmill"])} ({lead:.2f}×)</text>',
            ]
        parts.append(f'<path d="M{LABELS + unit:.1f} {top}V{y + 6}" stroke="black" stroke-dasharray="3"/>')
    size = f'viewBox="0 0 {LABELS + BARS + 110} {y + ROW_HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", ""])


def rewrite(docs: Path, runs: dict[str, Run]) -> None:
    page = (docs / "speed.md").read_text()
    (docs / "speed.md").write_text(page[: page.index(BEGIN)] + BEGIN + table(runs) + page[page.index(END) :])
    (docs / "scoreboard.svg").write_text(chart(runs))
