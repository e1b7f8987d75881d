"""Draws time against rows as an SVG, and fails if any size takes over 10% longer than a larger one.

build/ops_bench --device cuda sweep | bench/plot_sweep.py sweep.svg
"""

import argparse
import math
import sys
from collections.abc import Iterable
from pathlib import Path

LEFT, RIGHT, TOP, BOTTOM = 64, 620, 36, 290
ROW_TICKS = [1, 4, 16, 64, 256, 1024, 4096]
TIME_TICKS = [30, 100, 300, 1000, 3000, 6000]
CLIFF = 1.10


def read_points(lines: Iterable[str]) -> list[tuple[int, float]]:
    """(rows, microseconds) of each `layer FORMAT ROWS ...` line."""
    cases = [line.split() for line in lines if line.startswith("layer ")]
    return sorted((int(words[2]), float(words[words.index("us") - 1])) for words in cases if "us" in words)


def place(value: float, ticks: list[int], start: int, end: int) -> float:
    return round(start + (end - start) * math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0]), 1)


def draw(points: list[tuple[int, float]]) -> str:
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 650 335" font-family="sans-serif" font-size="12">',
        '<rect width="650" height="335" fill="white"/>',
        f'<text x="{LEFT}" y="20">Microseconds for the matmuls of one 8B layer in Q4_K</text>',
        f'<text x="{(LEFT + RIGHT) // 2}" y="326" text-anchor="middle">rows</text>',
    ]
    for tick in ROW_TICKS:
        x = place(tick, ROW_TICKS, LEFT, RIGHT)
        parts.append(f'<path d="M{x} {TOP}V{BOTTOM}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{BOTTOM + 16}" text-anchor="middle">{tick:,}</text>')
    for tick in TIME_TICKS:
        y = place(tick, TIME_TICKS, BOTTOM, TOP)
        parts.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y}" dy="4" text-anchor="end">{tick:,}</text>')
    dots = [(place(rows, ROW_TICKS, LEFT, RIGHT), place(time, TIME_TICKS, BOTTOM, TOP)) for rows, time in points]
    parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in dots)}" fill="none" stroke="#1f6feb"/>')
    for (x, y), (rows, time) in zip(dots, points, strict=True):
        parts.append(f'<circle cx="{x}" cy="{y}" r="3" fill="#1f6feb"><title>{rows}: {time} us</title></circle>')
    return "\n".join([*parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    points = read_points(sys.stdin)
    if len(points) < 2:
        sys.exit("error: standard input holds no sweep; pipe in the output of `ops_bench sweep`")
    output.write_text(draw(points))
    ratio, rows = max((time / min(t for _, t in points[i + 1 :]), rows) for i, (rows, time) in enumerate(points[:-1]))
    print(f"the worst size, {rows} rows, takes {ratio:.2f} times as long as a larger one")
    sys.exit(1 if ratio > CLIFF else 0)


if __name__ == "__main__":
    main()
