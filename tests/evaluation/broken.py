"""A sound environment, odd ones that are sound too, and ones that each have one deliberate fault."""

import asyncio
import math
import random
import time
from random import Random
from typing import ClassVar

from drillyard import Env, Task, tool


class Shop(Env):
    """The opening names an item. Its price shows only in a look-up with the right name."""

    max_turns = 5

    def reset(self, task):
        rng = Random(task.seed)
        self.item, self.cost = f"item{rng.randrange(10**6)}", rng.randrange(1000, 10**6)
        self.looks, self.said = 0, None
        return f"Price {self.item}"

    @tool
    def price(self, item: str) -> str:
        """Look up a price."""
        self.looks += item == self.item
        return str(self.cost) if item == self.item else "Not sold here"

    @tool
    def answer(self, cost: int) -> str:
        """Give the final answer."""
        self.done, self.said, self.solved = True, cost, cost == self.cost
        return "Thanks"

    def reward(self):
        return 0.9 * self.solved + 0.1 * bool(self.looks)

    def oracle(self):
        cost = yield "price", {"item": self.item}
        yield "answer", {"cost": int(cost)}


class Sums(Env):
    """A data set's rows: one reply, and no verdict unless it is a sum of money."""

    def tasks(self, split):
        numbers = range(40) if split == "train" else range(40, 50)
        return [Task(id=f"row-{n}", split=split, data={"prompt": f"Double {n}", "answer": 2 * n}) for n in numbers]

    def reset(self, task):
        self.row, self.text = task.data, ""
        return self.row["prompt"]

    def reply(self, text):
        self.text = text

    def reward(self):
        return float(self.text == f"${self.row['answer']}") if self.text.startswith("$") else None


class SameOpening(Shop):
    def reset(self, task):
        super().reset(task)
        self.item = "tea"
        return "Price the usual"


class NoOracle(Shop):
    oracle = Env.oracle

    def reward(self):
        return float(self.solved)


class Costs(Shop):
    def reward(self):
        return -1.0 if self.solved else -10.0


class OneAtATime(Shop):
    """Like a server with room for one session."""

    seat = asyncio.Lock()

    async def reset(self, task):
        await self.seat.acquire()
        return super().reset(task)

    async def close(self):
        self.seat.release()


class Slow(Shop):
    calls = 0

    def price(self, item: str) -> str:
        Slow.calls += 1
        time.sleep(0.1)
        return super().price(item)


class IgnoresSeed(Shop):
    def reset(self, task):
        return super().reset(Task(id="", seed=random.SystemRandom().getrandbits(32)))


class HiddenDraw(Shop):
    def reset(self, task):
        opening = super().reset(task)
        self.cost = random.randrange(10**9)
        return opening


class HiddenDrawNoOracle(HiddenDraw):
    oracle = Env.oracle


class DrawOnlyInReward(HiddenDraw):
    def oracle(self):
        yield "answer", {"cost": self.cost}


class DrawNeverShown(NoOracle):
    def reset(self, task):
        self.secret = random.random()
        return super().reset(task)


class NoisyReward(Shop):
    def reward(self):
        return super().reward() + random.gauss(0, 0.01)


class SeedsTheGlobalGenerator(Shop):
    def reset(self, task):
        random.seed(task.seed)
        return super().reset(task)

    def price(self, item: str) -> str:
        self.cost = random.randrange(10**6)
        return super().price(item)


class SharedSecret(Shop):
    def reset(self, task):
        opening = super().reset(task)
        SharedSecret.cost = vars(self).pop("cost")
        return opening


class SharedLog(Shop):
    log: ClassVar[list] = []

    def answer(self, cost: int) -> str:
        self.log.append(cost)
        return f"{super().answer(cost)}, customer {len(self.log)}"


class OracleCheats(Shop):
    def oracle(self):
        self.cost = 7
        yield "answer", {"cost": 7}


class OneProblem(Shop):
    def reset(self, task):
        return super().reset(Task(id="", seed=1))


class NullReward(NoOracle):
    def reward(self):
        return None


class NanReward(Shop):
    def reward(self):
        return 1.0 if self.solved else math.nan


class UnscoredSuccess(Shop):
    def reward(self):
        return None if self.solved else 0.0


class RaisesOnJunk(Shop):
    def price(self, item: str) -> str:
        return {self.item: super().price(item)}[item]


class Backwards(Shop):
    def reward(self):
        return -super().reward()


class NeverSolved(Shop):
    def reward(self):
        reward, self.solved = super().reward(), False
        return reward


class PaysForSilence(Shop):
    def reward(self):
        return 1.0 if self.solved else 0.9 * (self.said is None)


class PaysForFinishing(Shop):
    def reward(self):
        return 0.1 * self.solved + 0.9 * self.done


class PaysForEachLook(Shop):
    def reward(self):
        return 0.8 * self.solved + 0.2 * self.looks


class FindsTheAnswerAnywhere(Sums):
    def reward(self):
        self.solved = str(self.row["answer"]) in self.text.split()
        return float(self.solved)

    def oracle(self):
        yield str(self.row["answer"])


class NoisyJudge(Sums):
    def reward(self):
        return random.SystemRandom().random() - 1


class MostlyYes(Sums):
    def reward(self):
        self.solved = self.text == next(self.oracle())
        return float(self.solved)

    def oracle(self):
        yield "Yes" if self.row["answer"] % 40 else "No"


class Overlaps(Shop):
    def tasks(self, split):
        return [Task(id=f"{split}-{n}", seed=n + 1, split=split) for n in range(30)]


class CannotStart(Shop):
    def reset(self, task):
        raise KeyError("stock")
