"""An agent written with openai-agents (pip install openai-agents), trained as it stands.

drillyard train examples/lookup.toml --set env=examples/framework.py:cashier --set grpo.max_turns=3
"""

from contextlib import suppress
from random import Random

from agents import Agent, MaxTurnsExceeded, ModelSettings, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

FRUIT = ["apples", "pears", "plums", "grapes", "lemons", "cherries", "mangoes", "figs"]


async def cashier(task, base_url: str) -> dict:
    rng, charged = Random(task.seed), []
    amounts = range(100 + (task.split == "eval"), 999, 2)  # The odd ones are held out.
    prices, wanted = dict(zip(FRUIT, rng.sample(amounts, len(FRUIT)), strict=True)), rng.choice(FRUIT)

    @function_tool
    def price_of(fruit: str) -> str:
        """Look up a price."""
        return str(prices.get(fruit, "No such fruit"))

    @function_tool
    def charge(cents: int) -> str:
        """Charge the customer."""
        charged.append(cents)
        return "Paid"

    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        agent = Agent(
            name="cashier",
            model=OpenAIChatCompletionsModel("any", client),
            model_settings=ModelSettings(tool_choice="required"),
            reset_tool_choice=False,
            tools=[price_of, charge],
            tool_use_behavior={"stop_at_tool_names": ["charge"]},
        )
        with suppress(MaxTurnsExceeded):
            await Runner.run(
                agent, f"A customer buys {wanted}.", max_turns=3, run_config=RunConfig(tracing_disabled=True)
            )
    return {"solved": charged == [prices[wanted]]}
