"""What a request to an API needs to know of sampled tokens: where they should have ended, and the text of each."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from drillyard.engine.chat.dialogue import Dialogue
from drillyard.envs.requests import TurnOptions

_PART_OF_A_CHARACTER = "\ufffd"


def early_end(dialogue: Dialogue, tokens: Sequence[int], options: TurnOptions) -> int | None:
    """How many tokens to keep, if the model wrote on past a stop string or past the only call allowed."""

    def is_complete(count: int) -> bool:
        return options.is_complete(dialogue.parse(tokens[:count])[0])

    if options.several_calls and not options.stop:
        return None
    reply, _ = dialogue.parse(tokens)
    return None if options.trim(reply) == reply else bisect_left(range(len(tokens)), True, lo=1, key=is_complete)


def token_texts(dialogue: Dialogue, tokens: Sequence[int]) -> Iterator[str]:
    """A character that spans several tokens is given to the last of them."""
    previous = start = 0
    for end in range(1, len(tokens) + 1):
        # Decoded after the text before it, since some tokenizers drop a space at the start.
        before, after = (dialogue.parse(tokens[previous:stop])[1] for stop in (start, end))
        if after.endswith(_PART_OF_A_CHARACTER) and end < len(tokens):
            yield ""
        else:
            yield after[len(before) :]
            previous, start = start, end
