"""Two environments that were written after search was finished, and trained on once each: see docs/results.md.

drillyard train examples/chains.toml --set env=benchmarks/search_unseen.py:Clinic
"""

import json
from random import Random
from string import ascii_uppercase

from drillyard import Env, Task, tool

PETS = ["Biscuit", "Mango", "Pepper", "Olive", "Ziggy", "Nala", "Rufus", "Tofu", "Clover", "Juno", "Moss", "Waffles"]
VETS = ["Amara Okoye", "Lena Voss", "Tomas Ruiz", "Mei Tanaka", "Ivan Petrov", "Sara Lindqvist", "Noor Haddad"]
BIRDS = ["heron", "plover", "finch", "swift", "raven", "kestrel", "wren", "tern", "ibis", "crane"]


def numbers(rng: Random, task: Task, count: int) -> list[int]:
    """Multiples of 5 are held out."""
    return rng.sample([n for n in range(1000, 9999) if (n % 5 == 0) == (task.split == "eval")], count)


class Clinic(Env):
    """Two look-ups with results in JSON. The action needs a two-word name from one, and a number from the other."""

    system = "You work at the front desk of an animal clinic."
    max_turns = 6
    solved = False

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.records = dict(zip(PETS, numbers(rng, task, len(PETS)), strict=True))
        self.vets = {record: rng.choice(VETS) for record in self.records.values()}
        self.pet = rng.choice(PETS)
        return f"Please book {self.pet} in for a check-up with the usual vet."

    @tool
    def find_pet(self, name: str) -> str:
        """Find a pet in the register."""
        if name not in self.records:
            return json.dumps({"error": "unknown pet"})
        return json.dumps({"name": name, "insured": len(name) > 4, "record": self.records[name]})

    @tool
    def last_visit(self, record: int) -> str:
        """Show the last visit in a medical record."""
        if record not in self.vets:
            return json.dumps({"error": "unknown record"})
        return json.dumps({"reason": "vaccination", "seen_by": self.vets[record], "minutes": 10 + record % 17})

    @tool
    def opening_hours(self) -> str:
        """Say when the clinic is open."""
        return json.dumps({"weekdays": "8-18", "saturday": "9-13"})

    @tool
    def book(self, vet: str, record: int) -> str:
        """Book a check-up."""
        wanted = self.records[self.pet]
        self.done, self.solved = True, (vet, record) == (self.vets[wanted], wanted)
        return json.dumps({"booked": True})

    def reward(self) -> float:
        return float(self.solved)


class Racks(Env):
    """Three look-ups, of which the first is a table whose matching row has to be picked."""

    max_turns = 7
    solved = False

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.hosts = dict(zip(rng.sample(BIRDS, 4), (f"vm-{n}" for n in numbers(rng, task, 4)), strict=True))
        self.racks = {host: f"{rng.choice(ascii_uppercase)}{rng.randrange(10, 99)}" for host in self.hosts.values()}
        self.outlets = dict(zip(self.racks.values(), (f"pdu{n}" for n in numbers(rng, task, 4)), strict=True))
        self.service = rng.choice(list(self.hosts))
        return f"The {self.service} service has frozen. Cycle the power of its machine."

    @tool
    def list_services(self) -> str:
        """List each service with its host."""
        return "\n".join(["service | host", *(f"{service} | {host}" for service, host in self.hosts.items())])

    @tool
    def describe_host(self, host: str) -> str:
        """Describe a host."""
        return f"Linux, 16 cores, in rack {self.racks[host]}, hall 2." if host in self.racks else "No such host."

    @tool
    def describe_rack(self, rack: str) -> str:
        """Describe a rack."""
        return f"Air cooled. Power comes from {self.outlets[rack]}." if rack in self.outlets else "No such rack."

    @tool
    def cycle_power(self, outlet: str) -> str:
        """Turn an outlet off and on."""
        self.done, self.solved = True, outlet == self.outlets[self.racks[self.hosts[self.service]]]
        return "Power cycled."

    def reward(self) -> float:
        return float(self.solved)
