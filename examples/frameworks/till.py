"""The task that the agents in this folder share: look up a price, then charge it."""

from random import Random

FRUIT = ["apples", "pears", "plums", "grapes", "lemons", "cherries", "mangoes", "figs"]


class Till:
    """`tools` are plain functions, which each library wraps in its own way."""

    def __init__(self, task) -> None:
        rng, charged = Random(task.seed), []
        amounts = range(100 + (task.split == "eval"), 999, 2)  # The odd ones are held out.
        prices, wanted = dict(zip(FRUIT, rng.sample(amounts, len(FRUIT)), strict=True)), rng.choice(FRUIT)

        def price_of(fruit: str) -> str:
            """Look up a price.

            Args:
                fruit: Its name.
            """
            return str(prices.get(fruit, "No such fruit"))

        def charge(cents: int) -> str:
            """Charge the customer.

            Args:
                cents: The amount.
            """
            charged.append(cents)
            return "Paid"

        self.prompt, self.tools = f"A customer buys {wanted}.", [price_of, charge]
        self._charged, self._price = charged, prices[wanted]

    def reward(self) -> dict:
        return {"solved": self._charged == [self._price]}
