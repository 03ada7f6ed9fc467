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


def timed(rows, unit):
    for name, peer, ours, target in rows:
        verdict = f"{target} MISSED" if ours / peer > target else target
        yield name, peer / unit, ours / unit, ours / peer, verdict
