"""From questions to tasks: loaded once in a process, split, and named."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from drillyard.core.episode import Split, Task
from drillyard.core.seeds import derive
from drillyard.core.textfile import stamp
from drillyard.envs.skips import report_skips
from drillyard.envs.sql.generated import generated_questions
from drillyard.envs.sql.questions import Question, question_files, read_questions
from drillyard.envs.sql.vetting import Limits, vet, vet_cached

_HELD_OUT_SHARE = 0.2
# With fewer, an interval speaks of more questions about these same databases, and only paraphrases are clustered.
_ENOUGH_DATABASES = 5
_LOADING = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A task, and what the model must not see of it."""

    task: Task
    sql: str
    source: Path | str
    ordered: bool


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """`problems` by their task's id, for each split; `skipped` counts questions by reason."""

    problems: Mapping[Split, Mapping[str, Problem]]
    skipped: Mapping[str, int]


def load(data: Path | None, limits: Limits) -> Catalog:
    """With no `data`, the built-in questions. A question file that has changed is read again."""
    stamps = () if data is None else tuple(map(stamp, question_files(data)))
    with _LOADING:  # Episodes start on many threads at once.
        return _load(data, limits, stamps)


@lru_cache(maxsize=8)
def _load(data: Path | None, limits: Limits, _stamps: object) -> Catalog:
    questions = generated_questions() if data is None else read_questions(data)
    verdicts = vet(questions, limits) if data is None else vet_cached(data, questions, limits)
    split_of = _splitter(questions)
    problems: dict[Split, dict[str, Problem]] = {"train": {}, "eval": {}}
    repeats: Counter[tuple[Split, str]] = Counter()
    databases = Counter(split for split, _ in {(split_of(question), question.database) for question in questions})
    for question, verdict in zip(questions, verdicts, strict=True):
        if verdict.skipped or question.source is None:
            continue
        # The id and the data hold the database and the question alone, so one that is in both splits is seen to be.
        split, name = split_of(question), _name(question)
        repeats[split, name] += 1
        query = f"{derive(question.database, _plain(question.sql)):x}"
        task = Task(
            id=name if repeats[split, name] == 1 else f"{name}-{repeats[split, name]}",
            split=split,
            difficulty=verdict.difficulty,
            cluster=question.database if databases[split] >= _ENOUGH_DATABASES else query,
            data={"database": question.database, "question": question.text},
        )
        problems[split][task.id] = Problem(task=task, sql=question.sql, source=question.source, ordered=verdict.ordered)
    skips = [(v.skipped, question.origin) for question, v in zip(questions, verdicts, strict=True) if v.skipped]
    skipped = report_skips("sql", skips, len(questions), f"questions in {data}" if data else "questions")
    return Catalog(problems=problems, skipped=skipped)


def _splitter(questions: Sequence[Question]) -> Callable[[Question], Split]:
    """Hold out a fifth of the databases; or, if there is only one, a fifth of its gold queries.

    Skipped questions take part, so that no setting moves a task to the other split.
    """
    if any(question.split == "eval" for question in questions):
        return lambda question: question.split or "train"
    free = [question for question in questions if question.source is not None and not question.split]
    several = len({question.database for question in free}) > 1

    def unit(question: Question) -> str:
        return question.database if several else _plain(question.sql)

    units = sorted(set(map(unit, free)), key=derive)
    held_out = set(units[: max(round(_HELD_OUT_SHARE * len(units)), len(units) > 1)])
    return lambda question: question.split or ("eval" if unit(question) in held_out else "train")


def _name(question: Question) -> str:
    stem = question.database.rpartition("/")[2].partition(".")[0]
    words = re.findall(r"\w+", f"{stem[:40]} {_plain(question.text)[:60]}")[:7]
    return "-".join([*words, f"{derive(question.database, _plain(question.text)):016x}"[-8:]])


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(" ?.;")
