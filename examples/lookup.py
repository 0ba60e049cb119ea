"""Environments in which an answer has to be looked up with one tool and used in another. They have no teacher.

drillyard train examples/lookup.toml
"""

from random import Random
from typing import Literal

from drillyard import Env, Task, tool

PEOPLE = ["Alice", "Bruno", "Carmen", "Dmitri", "Elena", "Farid", "Grace", "Hiro", "Ines", "Jamal", "Kira", "Liam"]
PEOPLE += ["Maya", "Noah", "Olga", "Pablo", "Quinn", "Rosa", "Sven", "Tara", "Umar", "Vera", "Wei", "Yusuf", "Zoe"]
CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Delhi", "Rome", "Sydney", "Dublin", "Berlin", "Madrid"]
CITIES += ["Lagos", "Boston", "Vienna", "Seoul", "Athens", "Lisbon", "Prague", "Denver", "Nairobi"]
COMPLAINTS = {
    "billing": ["I was charged twice for the {}.", "The invoice for the {} is wrong.", "Refund the {}."],
    "shipping": ["My {} never came.", "The {} arrived crushed.", "The courier lost my {}."],
    "security": ["Someone stole the password of my {}.", "My {} was hacked.", "I got a phishing mail about my {}."],
}
GOODS = {"train": ["phone", "laptop", "router", "camera", "watch", "printer"], "eval": ["tablet", "console", "speaker"]}


def cities_of(person: str, split: str) -> list[str]:
    """A fifth of the pairs of a person and a city are held out."""
    return [city for n, city in enumerate(CITIES, PEOPLE.index(person)) if (n % 5 == 0) == (split == "eval")]


class Directory(Env):
    """An `Env`. The look-up takes a word."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.offices = {person: rng.choice(cities_of(person, task.split)) for person in PEOPLE}
        self.person = rng.choice(PEOPLE)
        return f"Send the parcel to the office where {self.person} works."

    @tool
    def find_office(self, name: str) -> str:
        """Look up the city where a person works."""
        return f"{name} works in {self.offices[name]}." if name in self.offices else "No such person."

    @tool
    def send_parcel(self, city: str) -> str:
        """Send the parcel to a city."""
        self.done, self.solved = True, city == self.offices[self.person]
        return "Sent."

    def reward(self) -> float:
        return float(self.solved)


class Helpdesk:
    """A class as TRL takes it. The answer is no copy: a complaint has to be matched with a team."""

    def reset(self, seed: int = 0, **row: object) -> str:
        rng = Random(seed)
        self._team = rng.choice(list(COMPLAINTS))
        goods = GOODS["eval" if seed >= 1_000_000 else "train"]  # Those are the seeds of the held-out tasks.
        self._complaint = rng.choice(COMPLAINTS[self._team]).format(rng.choice(goods))
        self.reward, self.done = 0.0, False
        return f"Ticket {rng.randrange(100, 1000)} has come in. Assign it to the right team."

    def read_ticket(self) -> str:
        """Read what the customer wrote."""
        return self._complaint

    def assign(self, team: Literal["billing", "shipping", "security"]) -> str:
        """Assign the ticket.

        Args:
            team: Who should handle it.
        """
        self.reward, self.done = float(team == self._team), True
        return "Assigned."
