"""The results as Markdown. Each function fills the block of its name in docs/performance.md."""

from collections.abc import Callable, Iterable, Sequence

from . import cost, race, targets
from .entrants import ENTRANTS
from .results import (
    FAR,
    FAST,
    LABELS,
    MODELS,
    OVERLAP_MODELS,
    SLOW,
    Link,
    NotMeasured,
    Results,
    Row,
)
from .targets import MB

# A section that began while others used more of the processors than this is flagged.
BUSY_SHARE = 0.2
UNTIMED = ("memory", "site_traffic")

_NAMES = {**LABELS, "rank-4": "thinwire, rank 4, fp32", "batched": "thinwire, batched"}


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(heads) - text_columns)
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (heads, rule, *rows))


def _ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _kb(value: float) -> str:
    return f"{value / 1000:,.0f}"


def _steps(rows: list[Row]) -> str:
    return table(
        ["Tensors", "Method", "Step, ms", "Worker's processor, ms", "Shard's, ms", "Sent, kB"],
        (
            [
                row["model"],
                _NAMES[row["method"]],
                *(_ms(row[time]) for time in ("step_ms", "worker_cpu_ms", "shard_cpu_ms")),
                _kb(row["sent_bytes"]),
            ]
            for row in rows
        ),
        text_columns=2,
    )


def _was_busy(results: Results) -> list[str]:
    timed = sorted(results.used.difference(UNTIMED))
    return [name for name in timed if results.sections[name]["busy"] > BUSY_SHARE]


def _machines(results: Results) -> list[str]:
    return sorted({results.sections[name]["hardware"] for name in results.used})


def hardware(results: Results) -> str:
    """Of the sections that were used."""
    busy = _was_busy(results)
    warning = f" **The machine was busy with other work during: {', '.join(busy)}.**"
    return f"<sub>{'; '.join(_machines(results))}.</sub>{warning if busy else ''}"


def verdicts(results: Results) -> str:
    def cells(target: targets.Target) -> list[str]:
        results.used.clear()
        own = target.cells(results)
        processors = "; ".join(machine.partition(",")[0] for machine in _machines(results))
        return [*own, processors + (", **busy**" if _was_busy(results) else "")]

    heads = ["Ratio", "Measured", "Target", "Verdict", "Processor"]
    return table(heads, map(cells, targets.targets()))


def training(results: Results) -> str:
    def step(model: str, method: str, link: Link) -> str:
        try:
            row = results.training(model, method, link)
        except NotMeasured:
            return ""
        return _ms(row["step_ms"]) + ("\\*" if row["steps"] == 1 else "")

    links = (FAST, SLOW, FAR)
    return "\n\n".join(
        table(
            [name, *(link.name for link in links), "Sent, kB"],
            (
                [
                    label,
                    *(step(model, method, link) for link in links),
                    _kb(results.training(model, method, FAST)["sent_bytes"]),
                ]
                for method, label in LABELS.items()
            ),
        )
        for model, name in MODELS.items()
    )


def phases(results: Results) -> str:
    times = ("step_ms", "compress_ms", "apply_ms", "wire_ms", "wait_ms", "shard_cpu_ms")
    return table(
        ["Model", "Link", "Step", "Compress", "Apply", "Wire", "Wait", "Shard's processor"],
        (
            [name, link.name, *(_ms(results.training(model, "thinwire", link)[t]) for t in times)]
            for model, name in MODELS.items()
            for link in (FAST, SLOW)
        ),
        text_columns=2,
    )


def race_losses(results: Results) -> str:
    def cell(scenario: str, name: str, seconds: float) -> str:
        rows = [row for row in race.runs(results, scenario, name) if row["seconds"] == seconds]
        return "".join(
            f"{row['loss']:.3f} ({row['steps'][0]:,})" + ", **crashed**" * bool(row["died"])
            for row in rows
        )

    found = sorted({(-row["seconds"], row["entrant"]) for row in results.rows("race")})
    rows = []
    for name, entrant in ENTRANTS.items():
        options = [f"`{key}={value}`" for key, value in entrant.options.items()]
        settings = ", ".join([f"rate {entrant.rate:g}", *options])
        for seconds in (-negated for negated, own in found if own == name):
            losses = [cell(scenario, name, seconds) for scenario in race.SCENARIOS]
            rows.append([entrant.label, settings, f"{seconds:g}", *losses])
    link = results.rows("race")[-1]["link"]
    return table([link, "Settings", "Seconds", *race.SCENARIOS.values()], rows, text_columns=2)


def trips(results: Results) -> str:
    models = ("10 tensors", "200 tensors")
    return table(
        ["Round trips a step", *models],
        (
            [LABELS[method], *(f"{targets.round_trips(m, method, results):.2f}" for m in models)]
            for method in ("thinwire", "one-round", "tuned")
        ),
    )


def memory(results: Results) -> str:
    def cells(row: Row) -> list[str]:
        # Weights and AdamW's two moments, over two shards.
        state = 3 * 4 * row["parameters"] / 2
        extra, allowed = targets.extra_bytes(row["model"], results)
        sizes = (row["worker_bytes"] - extra, extra, allowed, row["shard_bytes"], state)
        model: str = row["model"]
        return [MODELS.get(model, model), *(f"{size / MB:,.0f}" for size in sizes)]

    heads = ["MB", "Local run", "A worker adds", "Allowance", "A shard", "Its weights and state"]
    return table(heads, map(cells, results.rows("memory", method="thinwire")))


def many_workers(results: Results) -> str:
    counts = sorted({row["workers"] for row in results.rows("many_workers")})
    times = [f"{targets.shard_us(count, results):.0f}" for count in counts]
    return table(["Workers", *map(str, counts)], [["Microseconds per worker and step", *times]])


def model_check(results: Results) -> str:
    rows = []
    for model, name in MODELS.items():
        for method, round_trips in cost.ROUND_TRIPS.items():
            cells = [name, LABELS[method]]
            for link in (SLOW, FAR):
                guess = cost.predict_ms(results.training(model, method, FAST), link, round_trips)
                measured = results.training(model, method, link)["step_ms"]
                cells += [_ms(guess), f"{guess / measured - 1:+.0%}"]
            rows.append(cells)
    return table(["Model", "Method", SLOW.name, "Error", FAR.name, "Error"], rows, text_columns=2)


def projection(results: Results) -> str:
    parameters, large = 1e9, results.row("growth", model="124M")
    scale = parameters / large["parameters"]
    rows = []
    for nodes in (2, 16, 256):
        per_worker_ms = targets.shard_us(256, results) / 1000
        shard_ms = large["shard_cpu_ms"] * scale * 2 / nodes + nodes * per_worker_ms
        for link in (Link(SLOW.name, 100, 50), Link(FAST.name, 1000, 1), Link("10 Gbit/s", 10_000)):
            # Between two hosts, each sends exactly one payload.
            ours = cost.network_ms(cost.host_bytes(large["sent_bytes"] * scale, nodes), 2, link)
            ring = cost.network_ms(cost.host_bytes(4 * parameters, nodes), nodes - 1, link)
            times = (ring, ours, large["worker_cpu_ms"] * scale, shard_ms)
            where = f"{link.name}, {link.round_trip_ms} ms"
            rows.append([nodes, where, *(f"{ms / 1000:,.2f}" for ms in times)])
    heads = [
        "Nodes",
        "Link",
        "DDP's network",
        "thinwire's network",
        "Worker's core",
        "Shard's core",
    ]
    return table(heads, rows, text_columns=2)


def _host_cost(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        times = ("drained_ms", "call_ms", "call_cpu_ms", "worker_cpu_ms", "shard_cpu_ms")
        return [
            row["job"] + (", on the CPU" if row["device"] == "cpu" else ""),
            row["shard"] + (f", `--threads {row['threads']}`" if row["threads"] else ""),
            row["version"],
            *(f"{row[count]:,.0f}" for count in ("launches", "synchronisations")),
            *(f"{row[way] / MB:,.1f}" for way in ("to_device_bytes", "to_host_bytes")),
            *(_ms(row[time]) for time in times),
        ]

    heads = [f"Host cost, {rows[0]['model']}", "Shard", "Version", "Launches", "Syncs"]
    heads += ["To GPU, MB", "To host, MB", "Between steps", "Call", "Processor in the call"]
    return table([*heads, "Worker's processor", "Shard's"], map(cells, rows), text_columns=3)


def versions(results: Results) -> str:
    def cells(row: Row) -> list[str]:
        ours, theirs = row["step_ms"], row["baseline"]["step_ms"]
        model: str = row["model"]
        what = [MODELS.get(model, model), _NAMES[row["method"]], row["link"]]
        return [*what, _ms(ours), _ms(theirs), f"{ours / theirs:.2f}"]

    heads = ["Tensors", "Method", "Link", "Step, ms", "The baseline's", "Ratio"]
    return table(heads, map(cells, results.rows("versions")), text_columns=3)


def overlap(results: Results) -> str:
    def cells(model: str) -> list[str]:
        rows = [
            results.row("overlap", model=model, method=m) for m in ("local", "thinwire", "overlap")
        ]
        busy_ms = rows[-1]["worker_cpu_ms"] + rows[-1]["shard_cpu_ms"]
        return [OVERLAP_MODELS[model], *(_ms(row["step_ms"]) for row in rows), _ms(busy_ms)]

    heads = ["Milliseconds a step", "Local", "Waiting", "With overlap", "Its core is busy for"]
    return table(heads, map(cells, OVERLAP_MODELS))


def overlap_gpu(results: Results) -> str:
    times = ("step_ms", "call_ms", "mean_call_ms")
    return table(
        ["Milliseconds", "Between steps, median", "In the call, median", "In the call, mean"],
        (
            ["With overlap" if row["overlap"] else "Waiting", *(_ms(row[time]) for time in times)]
            for row in results.rows("overlap_gpu")
        ),
    )


def long_links(results: Results) -> str:
    return table(
        ["Model", "TCP", "Version", "Median, ms", "Mean, ms", "Sent, kB"],
        (
            [
                *(row[key] for key in ("model", "tcp", "version")),
                *(_ms(row[time]) for time in ("call_ms", "mean_call_ms")),
                _kb(row["sent_bytes"]),
            ]
            for row in results.rows("long_links")
        ),
        text_columns=3,
    )


def _site_steps(row: Row) -> list[str]:
    ratios = (row[time] / row["lone_ms"] for time in ("step_ms", "longest_ms"))
    return [*(f"{ratio:.2f}" for ratio in ratios), str(row["rounds"])]


def sites(results: Results) -> str:
    def cells(row: Row) -> list[str]:
        who = f"{row['sites']}" + (", one slow" if row["slow_site"] else "")
        ddp = f"{row['ddp_ms'] / row['lone_ms']:.0f}" if row["ddp_ms"] else ""
        setting = [who, row["arithmetic"], row["link"], _ms(row["lone_ms"]), ddp]
        return [*setting, *_site_steps(row), f"{row['interval']:.0f}"]

    heads = ["Sites", "Arithmetic", "Link", "Lone step, ms", "DDP's", "Mean step", "Longest"]
    return table([*heads, "Rounds", "Interval"], map(cells, results.rows("sites")), text_columns=3)


def site_faults(results: Results) -> str:
    rows = ([row["fault"], *_site_steps(row)] for row in results.rows("site_faults"))
    return table(["Fault", "Mean step", "Longest", "Rounds"], rows)


def site_traffic(results: Results) -> str:
    rows = results.rows("site_traffic")
    sizes = ["kB for each site", *(_kb(row["bytes"]) for row in rows)]
    return table(["Sites", *(str(row["sites"]) for row in rows)], [sizes])


def _printed(section: str) -> Callable[[Results], str]:
    """What another program printed, with its headings one level down."""
    return lambda results: f"\n{results.row(section)['markdown']}".replace("\n#", "\n##").strip()


BLOCKS: dict[str, Callable[[Results], str]] = {
    "training": training,
    "phases": phases,
    "race": race_losses,
    "fixed": lambda results: _steps(results.rows("fixed")),
    "core": lambda results: _steps(results.rows("core")),
    "trips": trips,
    "versions": versions,
    "overlap": overlap,
    "overlap-gpu": overlap_gpu,
    "long-links": long_links,
    "sites": sites,
    "site-faults": site_faults,
    "site-traffic": site_traffic,
    "memory": memory,
    "growth": lambda results: _steps(results.rows("growth")),
    "many-workers": many_workers,
    "small": lambda results: _steps(results.rows("small")),
    "host": lambda results: _host_cost(results.rows("host")),
    "host-large": lambda results: _host_cost(results.rows("host_large")),
    "model-check": model_check,
    "projection": projection,
    **{section: _printed(section) for section in ("python", "durability", "net", "kernels")},
}
