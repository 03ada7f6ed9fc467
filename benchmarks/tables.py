"""Print figures as Markdown tables."""


def table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(
            "|",
            " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in row),
            "|",
            flush=True,
        )


def verdict(figure, target):
    """Return the cell for a target, which is empty if there is none."""
    if target is None:
        return ""
    return f"{target} MISSED" if figure > target else target


def timed(rows, unit):
    for name, peer, ours, target in rows:
        yield name, peer / unit, ours / unit, ours / peer, verdict(ours / peer, target)
