"""What a run proved: all processes' counts as one report, and its summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from . import counters

#: For each section, a number by name.
Sections = dict[str, dict[str, int]]

_SUMMED = (
    counters.OPS,
    counters.CPU_FALLBACKS,
    counters.SYNCHRONIZATIONS,
    counters.COLLECTIVE_BYTES,
)
_MOST_LISTED = 8


def merge(processes: Iterable[counters.Counts]) -> Sections:
    """Sum the counts. A rank's peak memory is the largest of any of its processes and devices."""
    sums: dict[str, Counter[str]] = {section: Counter() for section in _SUMMED}
    peaks: dict[int, int] = {}
    for counts in processes:
        rank = counts[counters.RANK]
        for (section, name), value in counts.items():
            if section in sums:
                sums[section][name] += value
            elif section == counters.PEAK_MEMORY:
                peaks[rank] = max(peaks.get(rank, 0), value)
    sections = {section: dict(sorted(sums[section].items())) for section in _SUMMED}
    sections[counters.PEAK_MEMORY] = {str(rank): peaks[rank] for rank in sorted(peaks)}
    return sections


def summary(sections: Sections, chip: str) -> str:
    peaks = {f"rank {rank}": size for rank, size in sections[counters.PEAK_MEMORY].items()}
    rows = {
        "NPU ops": _listed(sections[counters.OPS], _calls),
        "Sent to the CPU by a chip": _listed(sections[counters.CPU_FALLBACKS], _calls),
        "Host synchronisations": _listed(sections[counters.SYNCHRONIZATIONS], _calls),
        "Peak device memory": _listed(peaks, _size),
        "Bytes sent": _listed(sections[counters.COLLECTIVE_BYTES], _size),
    }
    width = max(map(len, rows))
    lines = [f"npu-sharding: this ran on the CPU, on a stand-in for Ascend {chip}."]
    lines += [f"  {title:<{width}}  {text}" for title, text in rows.items()]
    return "\n".join(lines)


def _listed(numbers: Mapping[str, int], show: Callable[[int], str]) -> str:
    """List the largest numbers first."""
    largest = Counter(numbers).most_common(_MOST_LISTED)
    items = [f"{name.rpartition('::')[2]} {show(number)}" for name, number in largest]
    if len(numbers) > _MOST_LISTED:
        items.append(f"and {len(numbers) - _MOST_LISTED} more")
    return ", ".join(items) or "none"


def _calls(number: int) -> str:
    return f"x{number}"


def _size(number: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if number >= size:
            return f"{number / size:.1f} {unit}"
    return f"{number} B"
