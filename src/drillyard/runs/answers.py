"""What judges and simulated users have answered, kept so that a resumed run does not pay twice."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from drillyard.runs.files import to_json


class Answers(dict[str, Any]):
    """By the hash of the question. Until `keep_in` is called they last as long as the process."""

    _file: Path | None = None

    @staticmethod
    def key(question: Any) -> str:
        return hashlib.sha256(json.dumps(question).encode()).hexdigest()[:32]

    def keep_in(self, file: Path) -> None:
        self._file = file
        for line in file.read_bytes().splitlines() if file.exists() else ():
            with suppress(ValueError, TypeError):  # A torn line is asked again.
                self.update(json.loads(line))

    def add(self, key: str, answer: Any) -> None:
        self[key] = answer
        if self._file and self._file.parent.is_dir():  # It may be on another node.
            with self._file.open("ab") as file:  # The line break comes first, which closes a torn line.
                file.write(f"\n{to_json({key: answer})}".encode())
