def right_city(completions, city, **kwargs):
    """A completion is an episode's messages. The last should be the model's reply, with the city alone."""
    replies = [messages[-1]["content"] if messages[-1]["role"] == "assistant" else "" for messages in completions]
    return [float(reply.strip(" .\n") == right) for reply, right in zip(replies, city, strict=True)]
