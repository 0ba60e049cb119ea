"""An agent of smolagents (pip install smolagents openai).

drillyard train examples/lookup.toml --set env=examples/frameworks/with_smolagents.py:cashier
"""

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool
from till import Till


def cashier(task, base_url: str) -> dict:
    till = Till(task)
    model = OpenAIModel("any", api_base=base_url, api_key="unused")
    ToolCallingAgent(list(map(tool, till.tools)), model, max_steps=4, verbosity_level=LogLevel.OFF).run(till.prompt)
    return till.reward()
