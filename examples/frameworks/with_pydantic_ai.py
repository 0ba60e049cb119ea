"""An agent of Pydantic AI (pip install 'pydantic-ai-slim[openai]'), which speaks the Responses API.

drillyard train examples/lookup.toml --set env=examples/frameworks/with_pydantic_ai.py:cashier
"""

from contextlib import suppress

from pydantic_ai import Agent, UnexpectedModelBehavior, UsageLimitExceeded, UsageLimits
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from till import Till


async def cashier(task, base_url: str) -> dict:
    till = Till(task)
    model = OpenAIResponsesModel("any", provider=OpenAIProvider(base_url=base_url, api_key="unused"))
    async with Agent(model, tools=till.tools) as agent:
        with suppress(UnexpectedModelBehavior, UsageLimitExceeded):  # The model's failures are to be scored.
            await agent.run(till.prompt, usage_limits=UsageLimits(request_limit=4))
    return till.reward()
