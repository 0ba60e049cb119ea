"""Two look-ups in a row among five tools, with credit for each step on the way. It has no teacher.

drillyard train examples/returns.toml
"""

from random import Random

from drillyard import Env, Task, tool

CUSTOMERS = ["Abbott", "Baker", "Chen", "Diaz", "Evans", "Fischer", "Gupta", "Haddad", "Ito", "Jensen", "Khan", "Lopez"]
ITEMS = ["kettle", "lamp", "jacket", "router", "blender", "tent", "monitor", "drill"]
DEPOTS = ["Leeds", "Porto", "Ghent", "Turin", "Malmo", "Lyon", "Bremen", "Graz", "Cork", "Basel"]


class Returns(Env):
    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        numbers = range(100 + (task.split == "eval"), 1000, 2)  # The odd ones are held out.
        self.orders = dict(zip(CUSTOMERS, (f"A{n}" for n in rng.sample(numbers, len(CUSTOMERS))), strict=True))
        self.parcels = {order: (rng.choice(ITEMS), rng.choice(DEPOTS)) for order in self.orders.values()}
        self.customer = rng.choice(CUSTOMERS)
        self.found = self.opened = False
        return f"{self.customer} wants to return an order. Book its return to the depot that sent it."

    @tool
    def find_order(self, customer: str) -> str:
        """Find a customer's last order."""
        if customer not in self.orders:
            return "No such customer."
        self.found |= customer == self.customer
        return f"{customer} last placed order {self.orders[customer]} on the website."

    @tool
    def track_order(self, order: str) -> str:
        """Say where an order came from."""
        if order not in self.parcels:
            return "No such order."
        self.opened |= order == self.orders[self.customer]
        item, depot = self.parcels[order]
        return f"item: {item}, carrier: post, depot: {depot}, status: delivered"

    @tool
    def check_stock(self, item: str) -> str:
        """Say whether an item is in stock."""
        return "In stock." if item in ITEMS else "No such item."

    @tool
    def read_policy(self) -> str:
        """Read the rules for returns."""
        return "Returns are free within 30 days."

    @tool
    def book_return(self, depot: str) -> str:
        """Book the return to a depot."""
        self.done, self.solved = True, depot == self.parcels[self.orders[self.customer]][1]
        return "Booked."

    def reward(self) -> float:
        return 0.25 * self.found + 0.25 * self.opened + 0.5 * self.solved
