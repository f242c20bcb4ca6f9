"""Results as a table and as a chart."""

import itertools
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from rapt.bench.floors import FLOORS

NO_PEERS = ("rapt", "invariant", "no_recent", "unshared", "attention", "fast_accum", *FLOORS)
LEAST_NOISE = 0.005


@dataclass(frozen=True)
class Result:
    suite: str
    name: str
    dtype: str
    bytes_moved: int
    flops: int
    microseconds: dict[str, float]  # measured in this run
    recorded: dict[str, float]  # measured earlier, on the same kind of GPU
    noise: dict[str, float]  # how far a contender's rounds lie apart, as a share of its time

    @property
    def times(self) -> dict[str, float]:
        """Rapt's first, and recorded peers starred. `fa3` is the faster of its two paged forms."""
        times = self.microseconds | {f"{name}*": us for name, us in self.recorded.items()}
        if "fa3" in times and "fa3_planned" in times:
            times["fa3"] = min(times["fa3"], times.pop("fa3_planned"))
        return times

    @property
    def best_peer(self) -> str | None:
        times = {name: us for name, us in self.times.items() if name not in NO_PEERS}
        return min(times, key=times.__getitem__, default=None)

    def speed(self, peer: str) -> tuple[float, float]:
        """Rapt's against a peer, and the noise of that ratio."""
        noise = math.hypot(self.noise["rapt"], self.noise.get(peer, 0))
        return self.times[peer] / self.times["rapt"], max(noise, LEAST_NOISE)


def _mean(speeds: list[tuple[float, float]]) -> str:
    ratio = statistics.geometric_mean(ratio for ratio, _ in speeds)
    noise = max(math.hypot(*(noise for _, noise in speeds)) / len(speeds), LEAST_NOISE)
    return "tie" if abs(math.log(ratio)) < noise else f"{ratio:.2f}x"


def _suites(results: list[Result]) -> dict[str, list[Result]]:
    return {suite: list(rows) for suite, rows in itertools.groupby(results, lambda r: r.suite)}


def _label(result: Result, rows: list[Result]) -> str:
    return result.name if len({r.dtype for r in rows}) == 1 else f"{result.name} {result.dtype}"


def _contenders(rows: list[Result]) -> list[str]:
    return list(dict.fromkeys(name for r in rows for name in r.times))


def markdown(cells: list[list[str]]) -> str:
    """The first row is the head."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in (cells[0], rule, *cells[1:])]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(results: list[Result]) -> str:
    """Markdown, one table for each suite."""
    tables = []
    for suite, rows in _suites(results).items():
        names = _contenders(rows)
        cells = [[f"{suite} (us)", *names, "against the best", "rapt GB/s", "rapt TFLOP/s"]]
        for r in rows:
            us = r.times["rapt"]
            times = [f"{r.times[name]:.1f}" if name in r.times else "-" for name in names]
            best = f"{_mean([r.speed(r.best_peer)])} {r.best_peer}" if r.best_peer else "-"
            cells.append(
                [_label(r, rows), *times, best, f"{r.bytes_moved / us / 1e3:.0f}", f"{r.flops / us / 1e6:.3g}"]
            )
        columns = [[r.speed(name) for r in rows if name in r.times and name != "rapt"] for name in names]
        columns.append([r.speed(r.best_peer) for r in rows if r.best_peer])
        cells.append(["Rapt's speed, geometric mean", *(_mean(c) if c else "" for c in columns), "", ""])
        cells.append(["at its worst", *(_mean([min(c)]) if c else "" for c in columns), "", ""])
        tables.append(markdown(cells))
    if any(r.recorded for r in results):
        tables.append("* recorded on the same kind of GPU, not run now")
    return "\n\n".join(tables)


def chart(results: list[Result], path: Path, machine: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    suites = _suites(results)
    colours = {name: f"C{i}" for i, name in enumerate(_contenders(results))}
    figure = Figure(figsize=(11, 3.6 * len(suites)), layout="constrained")
    for i, (suite, rows) in enumerate(suites.items()):
        axes, by_bytes = figure.add_subplot(len(suites), 1, i + 1), "prefill" not in suite
        names = [name for name in _contenders(rows) if by_bytes or name != "floor"]
        width = 0.8 / len(names)
        for j, name in enumerate(names):
            rates = [
                (r.bytes_moved / 1e3 if by_bytes else r.flops / 1e6) / r.times.get(name, float("inf")) for r in rows
            ]
            places = [x - 0.4 + (j + 0.5) * width for x in range(len(rows))]
            axes.bar(places, rates, width, label=name.replace("*", " (recorded)"), color=colours[name])
        axes.set_xticks(range(len(rows)), [_label(r, rows) for r in rows], fontsize=8, rotation=15)
        axes.set(title=f"{suite}, {machine}", ylabel="GB/s" if by_bytes else "TFLOP/s")
        axes.margins(x=0.01, y=0.16)
        axes.legend(ncols=len(names), loc="upper left", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rapt"}):
        figure.savefig(path, facecolor="white")
