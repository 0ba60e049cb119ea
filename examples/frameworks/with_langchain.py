"""An agent of LangChain (pip install langchain langchain-openai).

drillyard train examples/lookup.toml --set env=examples/frameworks/with_langchain.py:cashier
"""

from contextlib import suppress

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from till import Till


def cashier(task, base_url: str) -> dict:
    till = Till(task)
    agent = create_agent(ChatOpenAI(model="any", base_url=base_url, api_key="unused"), till.tools)
    with suppress(GraphRecursionError):  # The model's failures are to be scored.
        agent.invoke({"messages": [{"role": "user", "content": till.prompt}]}, {"recursion_limit": 8})
    return till.reward()
