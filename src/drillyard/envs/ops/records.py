"""What an `ops` task consists of, and what a player leaves behind."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Ticket:
    id: str = ""
    service: str
    label: str = ""
    priority: str = ""
    owner: str = ""
    title: str = ""


@dataclass(frozen=True, kw_only=True)
class Post:
    channel: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Page:
    person: str
    commit: str


@dataclass(frozen=True, kw_only=True)
class Commit:
    """`minute` is when it was deployed. `undone` marks both a reverted commit and its revert."""

    id: str
    minute: int
    type: str
    subject: str
    internal: bool = False
    undone: bool = False

    def line(self) -> str:
        return f"{self.id} {clock(self.minute)} {self.type}: {self.subject}{' [internal]' if self.internal else ''}"


@dataclass(frozen=True, kw_only=True)
class Goal:
    """The right answer. `person` owns the ticket or gets the page; `commits` are the ids the channel must hear."""

    kind: str
    service: str
    channel: str
    person: str = ""
    label: str = ""
    priority: str = ""
    heading: str = ""
    commits: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """One task in one organisation. With `in_tracker`, the brief only points at a ticket that has the details."""

    brief: str
    runbook: str
    channels: tuple[str, ...]
    tickets: tuple[Ticket, ...]
    commits: Mapping[str, tuple[Commit, ...]]
    goal: Goal
    in_tracker: bool = False


@dataclass(kw_only=True)
class Work:
    """What the player has done so far. `posts` includes those sent to channels that do not exist."""

    tickets: list[Ticket] = field(default_factory=list)
    posts: list[Post] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    actions: int = 0
    malformed: int = 0
    read_first: bool = False
    finished: bool = False

    @property
    def begun(self) -> bool:
        return bool(self.tickets or self.posts or self.pages)


def clock(minute: int) -> str:
    return f"{minute // 60:02}:{minute % 60:02}"


def plain(name: str) -> str:
    """A name as it is compared: case, whitespace and a leading `#` or `@` do not count."""
    return "".join(name.split()).lstrip("#@").casefold()


def ticket_after(ticket: Ticket) -> str:
    """The id that the tracker gives next."""
    return f"T-{int(ticket.id.removeprefix('T-')) + 1}"
