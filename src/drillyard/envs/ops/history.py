"""Commit histories, and the two questions that tasks ask of one."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from random import Random

from drillyard.envs.ops import words
from drillyard.envs.ops.records import Commit

_LONGEST = 12


def histories(
    rng: Random, services: Sequence[str], public: Sequence[str], *, traps: bool
) -> dict[str, tuple[Commit, ...]]:
    """Each service's commits, oldest first. `public` are the types that belong in release notes."""
    # An id starts with a letter, so that no parser reads it as a number.
    ids = (f"{number:x}" for number in rng.sample(range(0xA00000, 0x1000000), _LONGEST * len(services)))
    return {service: _history(rng, ids, public, traps) for service in services}


def release_notes(history: Sequence[Commit], public: Sequence[str]) -> tuple[str, ...]:
    """The ids that belong in the next release's notes."""
    return tuple(c.id for c in _unreleased(history) if c.type in public and not c.internal and not c.undone)


def outage(rng: Random, history: Sequence[Commit]) -> tuple[int, str]:
    """The minute of an alert and the id of the commit to blame. Often a revert lies between the two."""
    recent = _unreleased(history)
    reverts = [commit for commit in recent if commit.type == "revert"]
    standing = [commit for commit in recent if not commit.undone]
    minute = rng.choice(reverts if reverts and rng.random() < 0.5 else standing).minute + rng.randrange(1, 9)
    return minute, [commit.id for commit in standing if commit.minute < minute][-1]


def _unreleased(history: Sequence[Commit]) -> Sequence[Commit]:
    return history[[commit.type for commit in history].index("release") + 1 :]


def _history(rng: Random, ids: Iterator[str], public: Sequence[str], traps: bool) -> tuple[Commit, ...]:
    """Fewer than half of the commits belong in the notes, so that the grader can tell notes from a dump."""
    private = [name for name in words.COMMIT_TYPES if name not in public]
    minutes = accumulate((rng.randrange(10, 50) for _ in range(_LONGEST)), initial=8 * 60)

    def commit(type: str, subject: str = "", *, internal: bool = False, undone: bool = False) -> Commit:
        subject = subject or f"{rng.choice(words.VERBS)} the {rng.choice(words.PARTS)}"
        return Commit(id=next(ids), minute=next(minutes), type=type, subject=subject, internal=internal, undone=undone)

    plan = ["public"] * rng.randint(2, 3) + ["private"] * 2 + ["internal"] * traps
    rng.shuffle(plan)
    if traps:  # Never first: an alert after the revert needs an earlier commit to blame.
        plan.insert(rng.randint(1, len(plan)), "reverted")
    history = [commit(rng.choice(private)), commit(rng.choice(public))]
    history.append(commit("release", f"v{rng.randint(1, 9)}.{rng.randrange(10)}"))
    for role in plan:
        pool = private if role == "private" else public
        history.append(commit(rng.choice(pool), internal=role == "internal", undone=role == "reverted"))
        if role == "reverted":
            history.append(commit("revert", history[-1].id, undone=True))
    return tuple(history)
