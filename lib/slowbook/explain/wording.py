"""Numbers and comparisons in words, the same in a cell, a headline and a page."""

import math

from slowbook.store import Json


def ratio(value: float, row: Json | None = None) -> str:
    """Give digits enough that a bound which excludes 1 does not print as 1."""
    bounds = [row[end] for end in ("low", "high") if row[end] is not None] if row else [value]
    if value >= 10:
        return f"{value:.1f}"
    if value < 0.1:
        return f"{value:#.2g}"
    return f"{value:.{3 if any(abs(bound - 1) < 0.005 for bound in bounds) else 2}f}"


def interval(row: Json) -> str:
    if row["low"] is None:
        return "no interval"
    return f"{ratio(row['low'], row)} to {ratio(row['high'], row)}"


def ratio_with_interval(row: Json) -> str:
    return f"{ratio(row['time_ratio'], row)}× ({interval(row)})"


def seconds(value: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if abs(value) >= scale or unit == "ns":
            break
    return f"{significant(value / scale)} {unit}"


def significant(value: float) -> str:
    if not math.isfinite(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def device(described: Json, fell_back: bool = False) -> str:
    kind = " (CPU; no GPU was found)" if fell_back else " (CPU)"
    return described["name"] + (kind if described["type"] == "cpu" else "")


def takes(row: Json) -> str:
    """Return, say, `B takes 1.31× (1.27 to 1.35) the time per pixel of A`."""
    per = "" if row["unit"] == "step" else f" per {row['unit']}"
    return (
        f"“{row['candidate']}” takes {ratio_with_interval(row)} "
        f"the time{per} of “{row['baseline']}”"
    )


def verdict(row: Json) -> str:
    return f"negligibly {row['verdict']}" if row.get("negligible") else row["verdict"]


def _fix(row: Json) -> str:
    checked = [name for name in ("samples", "outputs") if row.get(f"same_{name}")]
    same = f", with the same {' and '.join(checked)}" if checked else ""
    predicted = row["predicted_time_ratio"]
    expected = f" (predicted {ratio(predicted)}×)" if predicted else ""
    return f"Fix: “{row['change']}” takes {ratio_with_interval(row)} the time{same}{expected}."


def summary(finding: Json) -> list[str]:
    """Return a finding in a few lines, for a terminal or a cell."""
    compared = [row for row in finding["comparisons"] if row["role"] == "user"]
    compared = [] if "listing" in finding["details"] or finding["reported"] else compared
    return [
        *(f"{name}: {text}" for name, text in finding["details"].get("listing", {}).items()),
        finding["headline"],
        *(f"{takes(row)}: {verdict(row)}." for row in compared if len(compared) > 1),
        *(finding["details"].get("conclusions") or map(_fix, finding["fixes"])),
        *([finding["advice"]] if finding.get("advice") and not finding["reported"] else []),
        *(f"Caveat: {caveat['text']}" for caveat in finding["caveats"]),
    ]


def facts(environment: Json) -> dict[str, str]:
    """Return what a run recorded about its machine, by name, leaving out what it lacks."""
    card, build = environment["device"], environment["build"]
    listed = {
        "Device": device(card),
        "GPU memory": _gibibytes(card.get("memory_bytes")),
        "Compute capability": ".".join(map(str, card.get("capability", []))),
        "Driver": card.get("driver"),
        "Power limit": card.get("power_limit_watts") and f"{card['power_limit_watts']:g} W",
        "One process at a time": card.get("exclusive"),
        "Other processes on the GPU": card.get("other_processes"),
        "Processor": f"{environment['processor']}, {environment['system']}",
        "Usable cores": f"{environment['usable_cores']:g}",
        "Load at the start": f"{environment['load']:.1f}",
        "Free shared memory": _gibibytes(environment["shared_memory_bytes"]),
        "Python": build["python"],
        "torch": build.get("torch"),
        "CUDA": build.get("cuda"),
        "cuDNN": build.get("cudnn"),
        "oneDNN": build.get("onednn"),
        "BLAS": build.get("blas"),
        "SIMD level": build.get("simd"),
        "Default threads": build.get("threads"),
        "TF32 in convolutions": build.get("cuda") and build["tf32_convolution"],
        "TF32 in matrix products": build.get("cuda") and build["tf32_matmul"],
        **environment["variables"],
        "slowbook": environment["slowbook"],
    }
    return {
        name: ("yes" if value else "no") if isinstance(value, bool) else str(value)
        for name, value in listed.items()
        if value not in (None, "")
    }


def _gibibytes(count: int | None) -> str | None:
    return None if count is None else f"{count / 2**30:.2f} GiB"
