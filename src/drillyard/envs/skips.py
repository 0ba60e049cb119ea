"""Telling the user which rows of their data could not become tasks."""

import logging
from collections import Counter
from collections.abc import Sequence

from drillyard.core.errors import InputError


def report_skips(env: str, skips: Sequence[tuple[str, str]], total: int, what: str, advice: str = "") -> dict[str, int]:
    """Count (reason, origin) pairs by reason, and warn of them. To skip all `total` of `what` is an error."""
    counts, first = dict(Counter(reason for reason, _ in skips).most_common()), dict(reversed(skips))
    if skips:
        lines = [f"  {reason}: {count} (first at {first[reason]})" for reason, count in counts.items()]
        report = "\n".join([f"{env}: skipped {len(skips)} of {total} {what}.", *lines])
        if len(skips) == total:
            raise InputError(f"{report}\n{advice}".rstrip())
        logging.getLogger("drillyard").warning(report)
    return counts
