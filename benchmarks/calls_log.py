"""Writes a log for the `calls` recipe from Seal-Tools and Schema-Guided Dialogue. docs/calls.md explains its rows.

python benchmarks/calls_log.py SEAL_TOOLS_FOLDER SGD_TRAIN_FOLDER --out log.jsonl
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

from calls_data import sgd
from calls_data.requests import Request, joined, parallel, single
from calls_data.seal import own_requests, read_lines
from calls_data.slots import words
from calls_data.texts import Pools
from calls_data.tools import Tool, rewrite
from calls_data.written import written_request, written_sources, written_tool

# Requests for each list of tools. A training step computes the list once for all of them.
REQUESTS = 6
DECLINE = "None of my tools can do that."
Row = dict[str, Any]


class Writer:
    def __init__(self, seal: Path, dialogues: sgd.Dialogues, seed: int) -> None:
        self.rng, self.dialogues = Random(seed), dialogues
        self.sources = {tool["api_name"]: tool for tool in read_lines(seal / "tool.jsonl")}
        self.seal_rows = [row for path in sorted(seal.glob("*.jsonl")) for row in read_lines(path) if "calling" in row]
        self.pools = _pools(self.seal_rows, dialogues.values)
        self.usable = [source for source in self.sources.values() if source["parameters"]]
        self.fields: dict[str, list[Row]] = defaultdict(list)
        for source in self.usable:
            self.fields[source["field"].split("/")[0]].append(source)
        # Four in five of Seal-Tools' arguments are text, so tools that take numbers are chosen more often.
        self.weights = [1 + 2 * sum(p["type"] != "str" for p in s["parameters"].values()) for s in self.usable]
        self.questions = [row for row in self.seal_rows if len(row["calling"]) == 1]
        self.written = written_sources()

    def generated(self) -> Iterator[Row]:
        """One to four tools, about half of them from one field, and requests written from their schemas."""
        rng = self.rng
        sources = rng.choices(self.usable, self.weights)
        for _ in range(rng.choice((0, 0, 0, 1, 1, 2, 3))):
            other = self._neighbour(sources) if rng.random() < 0.5 else rng.choices(self.usable, self.weights)[0]
            sources += [other] if _differs(other, sources) else []
        yield from self._filled([rewrite(rng, source, self.pools) for source in sources], [])

    def from_written(self) -> Iterator[Row]:
        """Model-written tools, beside others of their field or of Seal-Tools."""
        rng = self.rng
        first = rng.choice(self.written)
        kin = [source for source in self.written if source["field"] == first["field"] and source is not first]
        others = rng.sample(kin if rng.random() < 0.6 else self.written, rng.choice((0, 0, 1, 1, 2)))
        tools = [written_tool(rng, source, self.pools) for source in (first, *(s for s in others if s is not first))]
        if rng.random() < 0.25:
            tools.append(rewrite(rng, rng.choices(self.usable, self.weights)[0], self.pools))
        yield from self._filled(tools, [])

    def from_seal(self, row: Row) -> Iterator[Row]:
        """The tools of one of Seal-Tools' requests, with that request cut into one for each call."""
        names = dict.fromkeys(call["api"] for call in row["calling"])
        tools = {name: rewrite(self.rng, self.sources[name], self.pools, faithful=True) for name in names}
        if requests := own_requests(row, tools):
            asked = {name for request in requests for name, _ in request.calls}
            spare = [tool for tool in tools.values() if tool.name not in asked][: self.rng.choice((0, 1))]
            if len(requests) > 1 and self.rng.random() < 0.3:
                requests.append(joined(self.rng, requests[:3]))
            yield from self._filled([tool for tool in tools.values() if tool.name in asked] + spare, requests, 4)

    def from_sgd(self, service: str, exchanges: Sequence[sgd.Exchange]) -> Iterator[Row]:
        """A person's words as one request or, now and then, as the dialogue that they were."""
        rng, dialogues = self.rng, self.dialogues
        tools = {e.intent: dialogues.tool(rng, service, e.intent, exchanges) for e in exchanges}
        other = rewrite(rng, rng.choice(self.usable), self.pools)
        offered = [*tools.values(), *([other.schema] if rng.random() < 0.5 else [])]
        rng.shuffle(offered)
        for exchange in exchanges:
            call = (tools[exchange.intent]["function"]["name"], sgd.arguments(exchange, tools[exchange.intent]))
            text = " ".join(message["content"] for message in exchange.messages if message["role"] == "user")
            row = _row(Request(text, [call], "sgd"), offered)
            if rng.random() < 0.15:
                history = [m | {"weight": 0} if m["role"] == "assistant" else m for m in exchange.messages]
                row["messages"][:1] = history
            yield row
        elsewhere = [name for name in dialogues.exchanges if name[:4] != service[:4]]
        yield _row(
            Request(rng.choice(dialogues.exchanges[rng.choice(elsewhere)]).messages[0]["content"], [], "decline"),
            offered,
        )

    def _filled(self, tools: list[Tool], requests: list[Request], count: int = REQUESTS) -> Iterator[Row]:
        """The fewer tools there are, the more requests none of them can serve."""
        rng = self.rng
        if len({tool.name for tool in tools}) < len(tools):
            return
        turn = rng.randrange(len(tools))
        while len(requests) < count:
            tool, roll = tools[(turn := turn + 1) % len(tools)], rng.random()
            if rng.random() < (0.25 if len(tools) == 1 else 0.05):
                requests.append(self._unserved([tool.source for tool in tools]))
            elif roll < 0.06 and len(tools) > 1:
                requests.append(joined(rng, [self._request(each) for each in rng.sample(tools, 2)]))
            else:
                requests.append(self._request(tool, several=roll > (0.62 if len(tools) == 1 else 0.88)))
        schemas = [tool.schema for tool in rng.sample(tools, len(tools))]
        yield from (_row(request, schemas) for request in {request.text: request for request in requests}.values())

    def _request(self, tool: Tool, *, several: bool = False) -> Request:
        if "asked" in tool.source:
            return written_request(self.rng, tool, self.rng.choice((2, 2, 3, 4)) if several else 1)
        return (parallel if several else single)(self.rng, tool)

    def _unserved(self, offered: Sequence[Row]) -> Request:
        """A request for a tool that is not offered. Often that tool is from the same field."""
        rng = self.rng
        while True:
            if any("asked" in source for source in offered):
                kin = [source for source in self.written if source["field"] in (each["field"] for each in offered)]
                source = rng.choice(kin if rng.random() < 0.7 else self.written)
                text = written_request(rng, written_tool(rng, source, self.pools)).text
            elif rng.random() < 0.25:
                question = rng.choice(self.questions)
                source, text = self.sources[question["calling"][0]["api"]], question["query"]
            else:
                source = self._neighbour(offered) if rng.random() < 0.7 else rng.choices(self.usable, self.weights)[0]
                text = single(rng, rewrite(rng, source, self.pools)).text
            if _differs(source, offered):
                return Request(text, [], "decline")

    def _neighbour(self, sources: Sequence[Row]) -> Row:
        return self.rng.choice(self.fields[self.rng.choice(sources)["field"].split("/")[0]] or self.usable)


def _differs(source: Row, others: Sequence[Row]) -> bool:
    """Seal-Tools has many near twins, and a request could be for either."""

    def nouns(tool: Row) -> set[str]:
        return set(words(tool["api_name"])) - {"get", "info", "information", "data", "details", "calculate"}

    return not any(nouns(source) <= nouns(other) or nouns(other) <= nouns(source) for other in others)


def _pools(seal_rows: Sequence[Row], returned: Mapping[str, Sequence[str]]) -> Pools:
    seen: dict[str, list[str]] = defaultdict(list)
    for name, value in (item for row in seal_rows for call in row["calling"] for item in call["parameters"].items()):
        # Its authors' model filled some arguments with random letters, or with an earlier call's result.
        if (
            isinstance(value, str)
            and 1 < len(value) < 70
            and not re.search(r"[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]|_|'", value)
        ):
            seen[name].append(value)

    def pool(seal: str, slots: str = "", pattern: str = "[A-Z]", most: int = 150) -> list[str]:
        lists = [*(seen[name] for name in seal.split()), *(returned[slot] for slot in slots.split())]
        return [value for values in lists for value in list(dict.fromkeys(values))[:most] if re.match(pattern, value)]

    return {name: list(dict.fromkeys(values)) for name, values in seen.items()} | {
        "city": pool("location city destination origin", "city destination_city", most=100),
        "country": pool("country"),
        "address": pool("address", "street_address", r"\d"),
        "person": pool("author artist player_name patient_name", "artist directed_by", r"[A-Z]\w+ [A-Z]\w+$"),
        "language": pool("source_language target_language language"),
        "company": pool("company company_name organization brand manufacturer", "airlines"),
        "sentence": pool("text message description content", pattern=r"\S+ \S+ "),
        "title": pool("title name", "movie_name song_name restaurant_name attraction_name event_name album"),
    }


def _row(request: Request, tools: Sequence[Mapping[str, Any]]) -> Row:
    calls = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in request.calls]
    reply = {"content": None, "tool_calls": calls} if calls else {"content": DECLINE}
    messages = [{"role": "user", "content": request.text}, {"role": "assistant", **reply}]
    return {"messages": messages, "tools": tools, "category": request.kind}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seal", type=Path, help="has tool.jsonl, and .jsonl files of requests")
    parser.add_argument("sgd", type=Path, help="has schema.json and dialogues_*.json")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--generated", type=int, default=1300, help="lists of tools to write requests for")
    parser.add_argument("--written", type=int, default=1100, help="the same, of the model-written tools")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    writer = Writer(options.seal, sgd.Dialogues(options.sgd), options.seed)
    rows = [row for _ in range(options.generated) for row in writer.generated()]
    rows += [row for _ in range(options.written) for row in writer.from_written()]
    rows += [row for given in writer.seal_rows for row in writer.from_seal(given)]
    for service, exchanges in writer.dialogues.exchanges.items():
        for start in range(0, len(exchanges), REQUESTS - 1):
            rows += writer.from_sgd(service, exchanges[start : start + REQUESTS - 1])
    with options.out.open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    print(f"Wrote {len(rows):,} conversations to {options.out}.")


if __name__ == "__main__":
    main()
