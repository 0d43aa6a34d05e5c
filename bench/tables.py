"""Compares the measurements with the ceilings and the recorded times, and lays them out as text."""

from collections.abc import Sequence

from bench.cases import Json
from bench.launches import kind_of, share_of_ceiling
from bench.recorded import CONTROL_WORKLOAD, RECORDED

# Smaller kernels are bound by latency, or work out of the L2 cache.
LARGE_KERNEL_BYTES = 100e6


def add_comparisons(results: Json) -> None:
    recorded = RECORDED.get(results["card"])
    control_ms = results["peers"].get(CONTROL_WORKLOAD, {}).get("compile_ms")
    factor = control_ms / recorded.control_ms if recorded and control_ms else None
    results["control_factor"] = factor
    for case in results["cases"]:
        for launch in case.get("launches", []):
            launch |= share_of_ceiling(launch, results["ceilings"])
        times = [case[key] for key in ("direct_ms", "graph_ms") if key in case]
        if not (
            times and recorded and case["workload"] in recorded.best_ms.get(case["recipe"], {})
        ):
            continue
        case["te_recorded_ms"] = recorded.best_ms[case["recipe"]][case["workload"]]
        case["speedup"] = case["te_recorded_ms"] / min(times)
        if factor:
            case["te_scaled_ms"] = case["te_recorded_ms"] * factor
            case["scaled_speedup"] = case["speedup"] * factor
        if case["recipe"] == "delayed":
            case["speedup_over_kernels"] = recorded.delayed_kernels_ms[case["workload"]] / min(
                times
            )


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def format_table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def _name(case: Json) -> list[str]:
    return [case["workload"], case["recipe"], case["variant"]]


def format_launches(case: Json) -> str:
    rows = [["entry", "launch", "kind", "us", "work", "rate", "of ceiling"]]
    for launch in case["launches"]:
        if launch["ceiling"] == "copy_tbps":
            work, rate = f"{launch['bytes'] / 1e6:.1f} MB", f"{_number(launch['rate'], '.2f')} TB/s"
        else:
            work = f"{launch['flops'] / 1e9:.1f} GFLOP"
            rate = f"{_number(launch['rate'], '.0f')} TFLOP/s"
        cells = [f"{launch['us']:.1f}", work, rate, _number(launch["share"], ".0%")]
        rows.append([launch["entry"], launch["label"], launch["kind"], *cells])
    return f"{' '.join(_name(case))}\n{format_table(rows, 3)}"


def _device_time(launches: list[Json]) -> list[str]:
    def total_ms(*kinds: str) -> str:
        return f"{sum(each['us'] for each in launches if kind_of(each) in kinds) / 1e3:.3f}"

    large = [
        each["share"]
        for each in launches
        if kind_of(each) == "kernel" and each["bytes"] > LARGE_KERNEL_BYTES and each["share"]
    ]
    least = _number(min(large, default=None), ".0%")
    return [total_ms("gemm"), total_ms("attention"), total_ms("kernel", "zero"), least]


def _format_device_times(cases: list[Json]) -> str:
    rows = [["workload", "recipe", "variant", "GEMM", "attention", "other", "worst share"]]
    rows += [_name(case) + _device_time(case["launches"]) for case in cases]
    return (
        "Milliseconds on the device, and the least share of the copy ceiling that a generated "
        f"kernel of over {LARGE_KERNEL_BYTES / 1e6:.0f} MB reaches.\n{format_table(rows, 3)}"
    )


def _format_steps(results: Json) -> str:
    columns = [
        ("direct", "direct_ms", ".3f"),
        ("graph", "graph_ms", ".3f"),
        ("torch eager", "eager_ms", ".3f"),
        ("torch compiled", "compile_ms", ".3f"),
        ("TE recorded", "te_recorded_ms", ".2f"),
        ("speed-up", "speedup", ".3f"),
        ("TE scaled", "te_scaled_ms", ".2f"),
        ("speed-up", "scaled_speedup", ".3f"),
        ("over TE's kernels", "speedup_over_kernels", ".2f"),
    ]
    cases = [results["peers"].get(case["workload"], {}) | case for case in results["cases"]]
    columns = [column for column in columns if any(column[1] in case for case in cases)]
    rows = [["workload", "recipe", "variant", *(title for title, _, _ in columns)]]
    for case in cases:
        rows.append(_name(case) + [_number(case.get(key), form) for _, key, form in columns])

    if results["card"] not in RECORDED:
        note = "No times of Transformer Engine (TE) are recorded for this card."
    elif results["control_factor"]:
        note = (
            f"Compiled PyTorch on {CONTROL_WORKLOAD} takes {results['control_factor']:.3f} times "
            "as long as when TE was recorded; 'TE scaled' allows for that."
        )
    else:
        note = "The control did not run, so TE's recorded times are not scaled to this card."
    return (
        "Milliseconds per step. PyTorch ran here, in BF16; Transformer Engine (TE) did not. "
        f"Speed-ups take our faster time.\n{format_table(rows, 3)}\n{note}"
    )


def format_results(results: Json) -> str:
    """The details first and the summary last, where a terminal leaves it in view."""
    profiled = [case for case in results["cases"] if "launches" in case]
    parts = [format_launches(case) for case in profiled]
    parts.append(f"{results['card']}, torch {results['torch']}")
    if results["ceilings"]:
        parts[-1] += (
            ". Ceilings measured in this run: copy {copy_tbps:.2f} TB/s, FP8 GEMM "
            "{fp8_tflops:.0f} TFLOP/s, BF16 GEMM {bf16_tflops:.0f} TFLOP/s."
        ).format(**results["ceilings"])
    if profiled:
        parts.append(_format_device_times(profiled))
    parts.append(_format_steps(results))
    parts += [
        f"{' '.join(_name(case))} fell back: {case['fallbacks'].strip()}"
        for case in results["cases"]
        if case.get("fallbacks")
    ]
    parts += [f"FAILED {failure[:500]}" for failure in results["failures"]]
    return "\n\n".join(parts)
