"""Names beside the points of a figure, where they cover as little as they can."""

import math
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

_DISTANCES = (6, 14, 24, 36, 50, 68)  # in points; beyond the first, a line leads to the name
_ANGLES = (30, 150, -30, -150, 0, 180, 90, -90, 60, -60, 120, -120)
_FONT_SIZE = 8


class Point(NamedTuple):
    """A place in a panel, with the name and the colour of what stands there."""

    x: float
    y: float
    name: str
    colour: str


def _overlap(first: Bbox, second: Bbox) -> float:
    shared = Bbox.intersection(first, second)
    return 0.0 if shared is None else shared.width * shared.height


def name_points(axes: Axes, points: list[Point]) -> None:
    """Put each name at the nearest free place. The panel's size and limits must be final."""
    scale = axes.figure.dpi / 72
    places = axes.transData.transform([point[:2] for point in points]) / scale
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in places]
    panel = Bbox(axes.bbox.get_points() / scale)
    for point, (x, y) in zip(points, places, strict=True):
        text = axes.annotate(
            point.name,
            point[:2],
            (0, 0),
            textcoords="offset points",
            color=point.colour,
            fontsize=_FONT_SIZE,
            in_layout=False,
        )
        width, height = (side / scale for side in text.get_window_extent().size)
        options = []
        for distance in _DISTANCES:
            for angle in map(math.radians, _ANGLES):
                dx, dy = distance * math.cos(angle), distance * math.sin(angle)
                left = x + dx - width * (0 if dx > 1 else 1 if dx < -1 else 0.5)
                box = Bbox.from_bounds(
                    left, y + dy + height * (math.sin(angle) - 1) / 2, width, height
                )
                covered = sum(_overlap(box, other) for other in taken)
                outside = width * height - _overlap(box, panel)
                options.append((round(covered + 3 * outside), distance, box, (dx, dy)))
            if min(option[0] for option in options) == 0:
                break
        _, distance, box, end = min(options, key=lambda option: option[:2])
        text.set(position=(box.x0 - x, box.y0 - y), verticalalignment="bottom")
        taken.append(box.padded(1))
        if distance > _DISTANCES[0]:
            line = {"arrowstyle": "-", "color": point.colour, "linewidth": 0.4, "shrinkA": 0}
            axes.annotate("", point[:2], end, textcoords="offset points", arrowprops=line)


def name_line_ends(axes: Axes, ends: list[Point]) -> None:
    """Put each name to the right of the panel, as level with its line's end as the others allow."""
    low, high = axes.get_ylim()
    gap = 1.25 * _FONT_SIZE * axes.figure.dpi / 72 / axes.bbox.height
    ends = sorted(ends, key=lambda end: end.y)
    levels: list[float] = []
    for end in ends:
        levels.append(max((end.y - low) / (high - low), levels[-1] + gap if levels else 0))
    for index, (end, level) in enumerate(zip(ends, levels, strict=True)):
        axes.annotate(
            end.name,
            end[:2],
            (1.04, min(level, 1 - gap * (len(ends) - 1 - index))),
            textcoords="axes fraction",
            color=end.colour,
            fontsize=_FONT_SIZE,
            verticalalignment="center",
            arrowprops={"arrowstyle": "-", "color": end.colour, "lw": 0.4, "relpos": (0, 0.5)},
        )
