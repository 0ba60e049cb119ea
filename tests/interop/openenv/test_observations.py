import pytest

from drillyard.interop.openenv.client.observations import ObservationReader, tool_text

TASK = "Find the five-letter word in six guesses or fewer."


def told(*observations):
    narrator = ObservationReader()
    return [narrator.tell(observation) for observation in observations]


def test_a_growing_transcript_is_told_once_as_text_or_as_messages():
    lines = [TASK, "X X Y X G", "X X Y X G"]
    forms = [
        lambda seen: "\n".join(seen),
        lambda seen: [{"role": "user", "content": line} for line in seen],
        lambda seen: [{"sender_id": -1, "content": "\n".join(seen)}],
    ]
    for form in forms:
        assert told(*({"messages": form(lines[:count])} for count in (1, 2, 3))) == lines


def test_the_task_is_not_repeated_but_a_repeated_answer_is():
    steps = [{"task": TASK, "result": result, "metadata": {"secret": "crane"}} for result in ("", "1", "10", "10")]
    assert told(*steps) == [TASK, "result: 1", "result: 10", "result: 10"]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"content": [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}]}, "a\nb"),
        ({"content": [], "data": {"é": 1}}, '{"é": 1}'),
        (0, "0"),
        (None, ""),
    ],
)
def test_a_tools_result_as_text(result, text):
    assert tool_text(result) == text
