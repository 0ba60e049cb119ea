"""Small environments for search, each with one difficulty of its own."""

import json
from random import Random
from typing import Literal

from drillyard import Env, Task, tool

NAMES = ["Ada", "Bruno", "Chloe", "Dev", "Elena", "Farid", "Greta", "Hugo", "Ines", "Jamal", "Kira", "Liam"]
PLACES = ["New York", "Lima", "Cape Town", "Rio de Janeiro", "Oslo", "San Jose", "Abu Dhabi", "Rome", "La Paz"]
ITEMS = ["desk lamp", "kettle", "garden hose", "office chair", "tent", "power drill", "monitor", "rain jacket"]
FRUITS = ["apples", "pears", "plums", "figs", "limes", "dates", "melons", "grapes", "lemons", "quinces"]
MOODS = {"happy": ["superb", "lovely", "great"], "angry": ["awful", "broken", "useless"], "unsure": ["odd", "so-so"]}


class World(Env):
    """Paid only at the end, by `finish`."""

    max_turns = 6

    def finish(self, right: bool) -> str:
        self.done, self.solved = True, right
        return "Noted."

    def reward(self) -> float:
        return float(self.solved)


class Mood(World):
    """Nothing to look up: the answer, an enum, follows from the task."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.mood = rng.choice(list(MOODS))
        return f"Review {rng.randrange(1000)}: the {rng.choice(ITEMS)} is {rng.choice(MOODS[self.mood])}."

    @tool
    def label(self, mood: Literal["happy", "angry", "unsure"]) -> str:
        """Label the review."""
        return self.finish(mood == self.mood)


class Sum(World):
    """Nothing to look up, and the answer is a number that is not shown."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.terms = rng.randrange(10), rng.randrange(10)
        return "What is {} plus {}?".format(*self.terms)

    @tool
    def answer(self, total: int) -> str:
        """Give the answer."""
        return self.finish(total == sum(self.terms))


class Refund(World):
    """Numbers, of which one is written with a sign and a separator."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.number, self.paid = rng.randrange(1000, 9999), rng.randrange(50_000, 300_000) / 100
        return f"Pay back invoice #{self.number} within {rng.randrange(2, 30)} days."

    @tool
    def open_invoice(self, number: int) -> str:
        """Read an invoice."""
        return f"3 items, tax ${self.paid / 5:,.2f}, total ${self.paid:,.2f}" if number == self.number else "Unknown."

    @tool
    def refund(self, invoice: int, amount: float) -> str:
        """Pay an amount back."""
        return self.finish((invoice, amount) == (self.number, self.paid))


class Bill(World):
    """Only a calculator shows the answer, and its operands come from two messages."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.item, self.count, self.each = rng.choice(ITEMS), rng.randint(2, 9), rng.randrange(21, 99)
        return f"What do {self.count} of the {self.item} cost?"

    @tool
    def price(self, product: str) -> str:
        """Look up a price."""
        return f"{self.each} each" if product == self.item else "Unknown."

    @tool
    def multiply(self, a: int, b: int) -> str:
        """Multiply."""
        return str(a * b)

    @tool
    def answer(self, total: int) -> str:
        """Give the answer."""
        return self.finish(total == self.count * self.each)


class Phrases(World):
    """Arguments of one to three words, in the middle of sentences."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.item, self.place = rng.choice(ITEMS), rng.choice(PLACES)
        return f"Fetch the {self.item} from wherever it is kept."

    @tool
    def where_is(self, thing: str) -> str:
        """Say where a thing is kept."""
        return f"We keep that in {self.place} at the moment." if thing == self.item else f"We have no {thing}."

    @tool
    def fetch(self, source: str) -> str:
        """Fetch it."""
        return self.finish(source == self.place)


class Images(World):
    """A name with colons in it, and a number with its unit."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.image, self.size = f"hub:{rng.choice(FRUITS)}:v{rng.randrange(99)}", rng.randrange(100, 999)
        return f"Make room for {self.image} on the disk."

    @tool
    def inspect(self, image: str) -> str:
        """Give an image's size."""
        return f"size={self.size}MB" if image == self.image else "Unknown."

    @tool
    def reserve(self, megabytes: int) -> str:
        """Reserve room."""
        return self.finish(megabytes == self.size)


class Rows(World):
    """A JSON list, in which the row that matches the task has the answer. One argument is an enum."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.rows = [
            {"ref": f"u{rng.randrange(10**4)}", "name": name, "site": rng.choice(PLACES), "tier": rng.choice("ABC")}
            for name in rng.sample(NAMES, 6)
        ]
        self.row = rng.choice(self.rows)
        return f"Renew the plan of {self.row['name']}."

    @tool
    def list_users(self) -> str:
        """List all users."""
        return json.dumps({"count": len(self.rows), "users": self.rows})

    @tool
    def renew(self, user: str, plan: Literal["A", "B", "C"]) -> str:
        """Renew a user's plan."""
        return self.finish((user, plan) == (self.row["ref"], self.row["tier"]))


class Unjudged(Env):
    """It never says `solved`, pays a little for any delivery, and needs two look-ups that are not a chain."""

    max_turns = 5

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.guest, self.room, self.code = rng.choice(NAMES), rng.randrange(100, 999), f"K{rng.randrange(100, 999)}"
        self.paid = 0.0
        return f"Bring towels to {self.guest}."

    @tool
    def find_room(self, guest: str) -> str:
        """Find a guest's room."""
        return f"Staying in {self.room}." if guest == self.guest else "No such guest."

    @tool
    def todays_code(self) -> str:
        """Read the door code."""
        return f"Today it is {self.code}."

    @tool
    def deliver(self, door: int, key: str) -> str:
        """Deliver."""
        self.done, self.paid = True, 0.1 + 2 * ((door, key) == (self.room, self.code))
        return "Left there."

    def reward(self) -> float:
        return self.paid


class PaysForAnything(Unjudged):
    """Its real reward is out of reach."""

    def reward(self) -> float:
        return min(self.paid, 0.1)


class Toll(Env):
    """It never says `solved`, and its look-up costs reward, so a lucky guess among the listed names is paid best."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.key, names, self.paid = rng.randrange(100, 999), rng.sample(NAMES, 3), 0.0
        self.name = rng.choice(names)
        return f"One of {', '.join(names)} has key {self.key}."

    @tool
    def who_has(self, key: int) -> str:
        """Read the log."""
        self.paid -= 0.1
        return f"Signed out to {self.name}." if key == self.key else "Unknown."

    @tool
    def ask(self, name: str) -> str:
        """Ask for the key."""
        self.done, self.paid = True, self.paid + (name == self.name)
        return "Asked."

    def reward(self) -> float:
        return self.paid


class Booking(World):
    """Nothing to look up, but three values to copy from a request that is worded in two ways."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.wanted = " ".join(rng.sample(NAMES, 2)), rng.randrange(2, 40), f"{rng.randrange(10, 23)}:30"
        wordings = [
            "Table for {1} at {2}, if you can, under {0} please.",
            "This is {0} and we are {1}, due by {2} or so.",
        ]
        return rng.choice(wordings).format(*self.wanted)

    @tool
    def book(self, who: str, guests: int, time: str) -> str:
        """Book a table."""
        return self.finish((who, guests, time) == self.wanted)


class Credit(World):
    """A yes or no that follows from a look-up, whose argument stands in another place in each wording."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.name, self.has, self.asks = rng.choice(NAMES), rng.randrange(100, 999), rng.randrange(100, 999)
        wordings = ["{0} wants to draw {1}.", "Can we pay {1} to {0} today?", "Request from {0}: cash, {1}."]
        return wordings[task.seed // 10].format(self.name, self.asks)  # The first tasks show only one.

    @tool
    def balance(self, customer: str) -> str:
        """Look up a balance."""
        return f"{self.has} euros" if customer == self.name else "Unknown."

    @tool
    def decide(self, approve: bool) -> str:
        """Decide."""
        return self.finish(approve == (self.has >= self.asks))


class Asks(World):
    """The answer is a plain reply."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.name, self.place = rng.choice(NAMES), rng.choice(PLACES)
        return f"Where does {self.name} live?"

    @tool
    def address(self, name: str) -> str:
        """Look up an address."""
        return f"city: {self.place}, since: 2019" if name == self.name else "Nobody."

    def reply(self, text: str) -> None:
        self.finish(text == self.place)


class Library(World):
    """A table in columns, then records of several lines: two rows to pick, and a date to copy."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        titles = rng.sample(["Winter Light", "Salt", "The Long Road", "Paper Birds", "Night Train", "Ember"], 4)
        self.books = {title: f"bk-{rng.randrange(1000, 9999)}" for title in titles}
        self.loans = {name: f"2031-0{rng.randrange(1, 10)}-{rng.randrange(10, 29)}" for name in rng.sample(NAMES, 3)}
        self.title, self.name = rng.choice(titles), rng.choice(list(self.loans))
        return f'{self.name} would like to keep "{self.title}" for longer.'

    @tool
    def catalogue(self) -> str:
        """List the books."""
        return "\n".join(["code     title", *(f"{code}  {title}" for title, code in self.books.items())])

    @tool
    def borrowers(self, book: str) -> str:
        """List who has a copy."""
        if book != self.books[self.title]:
            return "Nobody has that."
        return "\n\n".join(f"reader: {name}\nbranch: Central\ndue: {due}" for name, due in self.loans.items())

    @tool
    def opening_hours(self) -> str:
        """Say when the library is open."""
        return "From 9:00 to 17:30."

    @tool
    def extend(self, book: str, current_date: str) -> str:
        """Extend the loan that ends on a date."""
        return self.finish((book, current_date) == (self.books[self.title], self.loans[self.name]))


class Servers:
    """A TRL class with nested JSON, the same tool twice, an action that must come first, and a closing reply."""

    def reset(self, seed: int = 0, **row: object) -> str:
        rng = Random(seed)
        self._app, self._database = (f"{kind}-{rng.randrange(100, 999)}" for kind in ("web", "db"))
        self._host, self._drained, self.reward = f"10.0.{rng.randrange(255)}.{rng.randrange(255)}", False, 0.0
        return f"The database behind {self._app} hangs. Drain its machine, then reboot it."

    def describe(self, name: str) -> str:
        """Describe a service.

        Args:
            name: The service.
        """
        known = {self._app: {"uses": [self._database], "port": 443}, self._database: {"machine": {"ip": self._host}}}
        return json.dumps({"spec": known[name]} if name in known else {"error": f"no service {name}"})

    def drain(self, address: str) -> str:
        """Move traffic away from a machine.

        Args:
            address: The machine.
        """
        self._drained |= address == self._host
        return "Drained." if address == self._host else "Unreachable."

    def reboot(self, address: str) -> str:
        """Reboot a machine.

        Args:
            address: The machine.
        """
        self.reward = float(self._drained and address == self._host)
        return "Rebooting."


class Room(World):
    """Things to take and to put in a box, as in a text game."""

    max_turns = 14

    def lay_out(self, rng: Random, *others: str) -> str:
        self.things = [f"{count} {fruit}" for count, fruit in zip(self.counts, rng.sample(FRUITS, 5), strict=False)]
        self.held, self.boxed = list[str](), list[str]()
        self.here = [*rng.sample(self.things, len(self.things)), *others]
        first, *rest = self.here[: len(self.things)]
        return f"You see {first} on a shelf. There are also {', '.join(rest)} on the floor."

    @tool
    def take(self, item: str) -> str:
        """Take a thing."""
        if item not in self.here:
            return "You cannot."
        self.here.remove(item)
        self.held.append(item)
        return f"You take the {item}."

    @tool
    def put(self, item: str) -> str:
        """Put a thing in the box."""
        if item not in self.held:
            return "You cannot."
        self.held.remove(item)
        self.boxed.append(item)
        self.solved = self.reward() == 1
        self.done = self.solved or self.boxed != self.wanted[: len(self.boxed)]
        return f"You put the {item} in the box."


class Riddle(Room):
    """The answer is in view, so a guess often works. The problem does not name the calculator's operations."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        a, b, operation = rng.randrange(21, 50), rng.randrange(3, 10), rng.choice(["add", "sub", "mul"])
        wording = {"add": f"{a} plus {b}", "sub": f"{b} below {a}", "mul": f"{a} times {b}"}
        self.problem, self.call, self.is_read = wording[operation], {"op": operation, "x": a, "y": b}, False
        self.counts = [int(self.calculate(op, a, b)) for op in (operation, *(op for op in wording if op != operation))]
        room = self.lay_out(rng, "note")
        self.wanted = self.things[:1]
        return f"Box as many as it says on the note. {room}"

    @tool
    def read(self, item: str) -> str:
        """Read a thing that you hold."""
        if item != "note" or item not in self.held:
            return "You cannot."
        self.is_read = True
        return f"It says: {self.problem}."

    @tool
    def calculate(self, op: Literal["add", "sub", "mul"], x: int, y: int) -> str:
        """Calculate."""
        return str({"add": x + y, "sub": x - y, "mul": x * y}[op])

    def reward(self) -> float:
        return (self.is_read + (self.boxed == self.wanted)) / 2


class Queue(Room):
    """Three to five things go into the box in order, so tasks differ in length."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.counts = sorted(rng.sample(range(2, 99), rng.randint(3, 5)))
        room = self.lay_out(rng)
        self.wanted = self.things
        return f"Box everything, the fewest first. {room}"

    @tool
    def sort(self) -> str:
        """List the things in order."""
        return "\n".join(self.things)

    def reward(self) -> float:
        return sum(boxed == wanted for boxed, wanted in zip(self.boxed, self.wanted, strict=False)) / len(self.wanted)


class Desks(World):
    """A ticket's id is handed on whichever desk it was opened at. Only a look-up tells the right desk."""

    def reset(self, task: Task) -> str:
        rng = Random(task.seed)
        self.mood, self.ticket, self.desk = rng.choice(list(MOODS)), f"T{rng.randrange(100, 999)}", ""
        self.word = rng.choice(MOODS[self.mood])
        return f"See to the review by {rng.choice(NAMES)}."

    @tool
    def read_review(self) -> str:
        """Read the review."""
        return f"It was {self.word}."

    @tool
    def open_ticket(self, desk: Literal["happy", "angry", "unsure"]) -> str:
        """Open a ticket."""
        self.desk = desk
        return f"Opened {self.ticket}."

    @tool
    def close_ticket(self, ticket: str) -> str:
        """Close a ticket."""
        return self.finish((ticket, self.desk) == (self.ticket, self.mood))
