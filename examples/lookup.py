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
    "billing": ["I was charged twice.", "The invoice is wrong.", "I want my money back."],
    "shipping": ["My order never came.", "The box arrived crushed.", "The courier lost it."],
    "security": ["Someone stole my password.", "My account was hacked.", "I got a phishing mail."],
}


class Directory(Env):
    """An `Env`. The look-up takes a word."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.offices = {person: rng.choice(CITIES) for person in PEOPLE}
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
        self._complaint = rng.choice(COMPLAINTS[self._team])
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
