"""The table and the chart."""

from dataclasses import dataclass, field
from html import escape
from statistics import median


@dataclass
class Target:
    """A bound on the ratio of two medians."""

    over: str
    under: str
    at_least: float | None = None
    at_most: float | None = None

    def holds(self, ratio):
        return ratio >= self.at_least if self.at_least else ratio <= self.at_most

    def __str__(self):
        return (
            f"at least {self.at_least:.3g}"
            if self.at_least
            else f"at most {self.at_most:.3g}"
        )


@dataclass
class Row:
    title: str
    unit: str
    samples: dict[str, list[float]]
    targets: list[Target] = field(default_factory=list)

    @property
    def medians(self):
        return {name: median(values) for name, values in self.samples.items()}

    def ratios(self):
        medians = self.medians
        measured = [
            target
            for target in self.targets
            if {target.over, target.under} <= medians.keys()
        ]
        return [
            (target, medians[target.over] / medians[target.under])
            for target in measured
        ]


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def table(rows):
    for row in rows:
        yield f"\n{row.title} ({row.unit})"
        for name, middle in row.medians.items():
            low, high = min(row.samples[name]), max(row.samples[name])
            yield f"  {name:<24}{figure(middle):>12}   {figure(low)} to {figure(high)}"
        for target, ratio in row.ratios():
            verdict = "met   " if target.holds(ratio) else "MISSED"
            pair = f"{target.over} / {target.under}"
            yield f"  {verdict} {pair} = {ratio:.2f}, target {target}"


def chart(rows):
    """A panel of bars for each row, two abreast, each on its own linear scale."""
    shapes, top = [], 10
    for pair in (rows[at : at + 2] for at in range(0, len(rows), 2)):
        for left, row in zip((10, 450), pair, strict=False):
            title = escape(f"{row.title} ({row.unit})")
            shapes.append(
                f'<text x="{left}" y="{top + 14}" font-weight="bold">{title}</text>'
            )
            for place, (name, value) in enumerate(row.medians.items()):
                x, y, width = (
                    left + 95,
                    top + 24 + 18 * place,
                    260 * value / max(row.medians.values()),
                )
                colour = "#1a7f4b" if name.startswith("ours") else "#9aa4ae"
                label = name.replace("ours", "arbormcp")
                shapes += [
                    f'<text x="{x - 6}" y="{y + 11}" text-anchor="end">{label}</text>',
                    f'<rect x="{x}" y="{y}" width="{width:.1f}" height="14" '
                    f'fill="{colour}"/>',
                    f'<text x="{x + width + 5:.1f}" y="{y + 11}">'
                    f"{figure(value)}</text>",
                ]
        top += 40 + 18 * max(len(row.samples) for row in pair)
    frame = f'viewBox="-20 0 900 {top}" font-family="sans-serif" font-size="12"'
    background = '<rect x="-20" width="100%" height="100%" fill="white"/>'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>',
            background,
            *shapes,
            "</svg>\n",
        ]
    )
