"""An agent written against the OpenAI API, trained as it stands. Its loop and its tools are its own.

drillyard train examples/lookup.toml --set env=examples/agent.py:porter
"""

import json
from random import Random

from openai import OpenAI

GUESTS = ["Ada", "Bruno", "Chloe", "Dev", "Elena", "Farid", "Greta", "Hugo"]


def schema(name: str, about: str, argument: str, kind: str) -> dict:
    parameters = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": about, "parameters": parameters}}


TOOLS = [
    schema("find_room", "Find a guest's room.", "guest", "string"),
    schema("deliver", "Take the parcel to a room.", "room", "integer"),
]


def porter(task, base_url: str) -> dict:
    rng = Random(task.seed)
    numbers = range(100 + (task.split == "eval"), 999, 2)  # The odd ones are held out.
    rooms, guest = dict(zip(GUESTS, rng.sample(numbers, len(GUESTS)), strict=True)), rng.choice(GUESTS)
    messages: list = [{"role": "user", "content": f"There is a parcel for {guest}."}]
    with OpenAI(base_url=base_url, api_key="unused") as client:
        for _ in range(3):
            answer = client.chat.completions.create(model="any", messages=messages, tools=TOOLS, tool_choice="required")
            messages.append(message := answer.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                arguments = json.loads(call.function.arguments)
                if call.function.name == "deliver":
                    return {"solved": arguments.get("room") == rooms[guest]}
                found = rooms.get(str(arguments.get("guest")), "No such guest")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(found)})
    return {"solved": False}
