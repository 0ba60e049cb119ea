import json

WEATHER = {
    "name": "weather",
    "description": "Forecast.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "default": 1},
            "wind": {"type": "boolean"},
            "near": {"type": "array", "items": {"type": "number"}},
        },
        "required": ["city"],
    },
}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def calls(*made):
    """As OpenAI's API logs them, with arguments as JSON text."""
    listed = [{"type": "function", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in made]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def row(*messages, **columns):
    return {"messages": list(messages), "tools": TOOLS} | columns


def chat(number):
    """Two turns of the assistant: a call, then a reply."""
    city = f"Town {number}"
    asked = [user(f"Weather in {city}?"), calls(("weather", {"city": city}))]
    return row(*asked, {"role": "tool", "content": "Rain"}, says("It will rain."), category=f"kind {number % 2}")


def write(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows), encoding="utf-8")
    return str(path)
