"""Markdown tables of measured figures."""

import bayesband as bb

TOLERANCE = 0.10


def final_regret(problem, policy, rounds, runs, seed=0):
    """[runs]."""
    results = bb.simulate(
        problem, policy, rounds=rounds, runs=runs, seed=seed, progress=False, records=1
    )
    return results.regret["policy"][:, -1]


def with_error(values):
    digits = 0 if values.mean() >= 100 else 1
    return f"{values.mean():,.{digits}f} ± {values.std() / len(values) ** 0.5:,.{digits}f}"


def beside(published, values):
    """The published figure, then ours, in bold where they differ by more than the tolerance."""
    change = float(values.mean()) / published - 1
    text = f"{published:,g} → {with_error(values)} ({change:+.0%})"
    return f"**{text}**" if abs(change) > TOLERANCE else text


def table(title, header, rows):
    print(f"**{title}**\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
