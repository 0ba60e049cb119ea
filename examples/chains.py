"""Chains of look-ups that are paid only at the end. They have no teacher, so search finds one.

drillyard train examples/chains.toml
"""

from random import Random

from drillyard import Env, Task, tool

PEOPLE = ["Abbott", "Baker", "Chen", "Diaz", "Evans", "Fischer", "Gupta", "Haddad", "Ito", "Jensen", "Khan", "Lopez"]
CITIES = ["Leeds", "Porto", "Ghent", "Turin", "Malmo", "Lyon", "Bremen", "Graz", "Cork", "Basel", "Split", "Bergen"]


class Chain(Env):
    """A customer has an order, which is in a parcel, which lies in a city. `look_ups` says how far back a task starts.

    With `listed`, the task names four cities of which one is right, so a guess often succeeds.
    """

    max_turns = 6
    solved = False

    def __init__(self, look_ups: int = 3, listed: bool = False) -> None:
        self.look_ups, self.listed = look_ups, listed

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        numbers = range(100 + (task.split == "eval"), 1000, 2)  # The odd ones are held out.
        self.orders = dict(zip(PEOPLE, (f"A{n}" for n in rng.sample(numbers, len(PEOPLE))), strict=True))
        self.parcels = {order: f"P{n}" for order, n in zip(self.orders.values(), rng.sample(numbers, 12), strict=True)}
        self.cities = {parcel: rng.choice(CITIES) for parcel in self.parcels.values()}
        customer = rng.choice(PEOPLE)
        order = self.orders[customer]
        self.parcel = self.parcels[order]
        self.city = self.cities[self.parcel]
        lost = [f"Parcel {self.parcel}", f"The parcel of order {order}", f"The parcel for {customer}"]
        options = sorted([self.city, *rng.sample([city for city in CITIES if city != self.city], 3)])
        hint = f" It is in {', '.join(options[:3])} or {options[3]}." if self.listed else ""
        return f"{lost[self.look_ups - 1]} is stuck. Send a courier to collect it.{hint}"

    @tool
    def find_order(self, customer: str) -> str:
        """Find a customer's last order."""
        return f"{customer} last bought {self.orders[customer]} online." if customer in self.orders else "Not found."

    @tool
    def find_parcel(self, order: str) -> str:
        """Say which parcel holds an order."""
        return f"It was packed as {self.parcels[order]} on Monday." if order in self.parcels else "Not found."

    @tool
    def locate(self, parcel: str) -> str:
        """Say where a parcel is."""
        return f"Last scanned in {self.cities[parcel]} by the carrier." if parcel in self.cities else "Not found."

    @tool
    def read_policy(self) -> str:
        """Read the rules for couriers."""
        return "Couriers work on weekdays, and collect within 2 days."

    @tool
    def send_courier(self, city: str, parcel: str) -> str:
        """Send a courier to a city, to collect a parcel."""
        self.done, self.solved = True, (city, parcel) == (self.city, self.parcel)
        return "Sent."

    def reward(self) -> float:
        return float(self.solved)
