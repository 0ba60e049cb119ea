"""An agent of OpenAI's Agents SDK (pip install openai-agents), which speaks the Responses API.

drillyard train examples/lookup.toml --set env=examples/frameworks/with_agents_sdk.py:cashier
"""

from contextlib import suppress

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI
from till import Till


async def cashier(task, base_url: str) -> dict:
    till = Till(task)
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        model = OpenAIResponsesModel("any", client)
        agent = Agent(name="cashier", model=model, tools=list(map(function_tool, till.tools)))
        with suppress(MaxTurnsExceeded, ModelBehaviorError):  # The model's failures are to be scored.
            await Runner.run(agent, till.prompt, max_turns=4, run_config=RunConfig(tracing_disabled=True))
    return till.reward()
