"""Timing, and scaling up what would take hours."""

import time


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def scaled(work, small, large, total):
    """Seconds for `work(total)`, from two sizes, so that a fixed cost counts once."""
    work(min(small, 10))
    first, second = (timed(lambda size=size: work(size))[0] for size in (small, large))
    return second + (second - first) / (large - small) * (total - large)


def show(name, ours, **baselines):
    print(f"{name}: {ours:.3g}", flush=True)
    for baseline, seconds in baselines.items():
        print(f"    {baseline}: {seconds:.4g}, {seconds / ours:.3g} times ours", flush=True)
