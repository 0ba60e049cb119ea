"""An environment's factory, with how its episodes are run and scored."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from drillyard.core.episode import Episode, Message, MixedTask, Score, Task
from drillyard.envs.base import Env
from drillyard.envs.main_thread import MainThread

EnvFactory = Callable[[], Env]

# The next thing that a simulated user says, or None if they leave.
User = Callable[[Task, Sequence[Message]], Awaitable[str | None]]


class Judge(Protocol):
    name: str

    async def grade(self, group: Sequence[Episode], salt: int = 0) -> list[Episode]:
        """The episodes with its part added to their scores, or excluded. Another `salt` asks afresh."""


@dataclass(frozen=True, kw_only=True)
class Configured:
    """`knows_solved` says that to leave `solved` unset means no. With `solved_at`, a reward that high is solved.

    One that `compares` grades a group at once. If it is `stateless`, to keep its episodes open costs nothing.
    `has_judges` holds even where the `judges` are not asked. A mixture has `members`, by name.
    """

    make: EnvFactory
    main_thread: MainThread = field(default_factory=MainThread)
    knows_solved: bool = False
    solved_at: float | None = None
    compares: bool = False
    stateless: bool = False
    has_judges: bool = False
    judges: Sequence[Judge] = ()
    user: User | None = None
    members: "Mapping[str, Configured]" = field(default_factory=dict)

    def __call__(self) -> Env:
        return self.make()

    def thresholded(self, score: Score) -> Score:
        return score if self.solved_at is None else replace(score, solved=score.reward >= self.solved_at, judged=True)

    def without_models(self) -> "Configured":
        """Nothing is paid for: no judge is asked, and a simulated user leaves at once."""
        return replace(self, judges=(), user=self.user and _leave)


def configured(make_env: EnvFactory, task: Task) -> Configured:
    """That which plays `task`."""
    whole = make_env if isinstance(make_env, Configured) else Configured(make=make_env)
    return whole.members[task.env] if isinstance(task, MixedTask) else whole


async def _leave(task: Task, transcript: Sequence[Message]) -> None:
    return None
