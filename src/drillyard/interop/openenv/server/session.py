"""One client's session on the server: its episodes, one after another, under the same `Session` as in-process ones."""

import asyncio
import logging
from contextlib import suppress
from random import Random
from time import monotonic
from typing import Any
from uuid import uuid4

from drillyard.core.episode import Outcome, Reply, Stop, Task, ToolCall, Turn, text_of
from drillyard.core.errors import RunError, describe
from drillyard.core.images import data_url, digests_in, file_of
from drillyard.envs.base import Env, defines
from drillyard.envs.replaying import ReplayingSession
from drillyard.envs.session import Session
from drillyard.interop.openenv import wire
from drillyard.interop.openenv.server.catalogue import LONGEST_TIMEOUT, Catalogue
from drillyard.interop.openenv.wire import Refused
from drillyard.rollout.scripted import ScriptedPlayer

log = logging.getLogger("drillyard.serve")


class ServerSession:
    """`reset` and `step` return OpenEnv's `observation`, `reward` and `done`, or raise `Refused`."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.episode_id: str | None = None
        self.task: Task | None = None
        self.done = False
        self._catalogue = catalogue
        self._busy = asyncio.Lock()
        self._used = monotonic()
        self._session: Session | None = None
        self._steps = self._limit = 0
        self._opening: list[str] = []
        self._results: list[str] = []
        self._player: ScriptedPlayer | None = None
        self._closed = False

    def idle_seconds(self) -> float:
        return 0.0 if self._busy.locked() else monotonic() - self._used

    def state(self) -> dict[str, Any]:
        """Nothing about the task, since even its id may give the answer away."""
        self._used = monotonic()
        return {"episode_id": self.episode_id, "step_count": self._steps, "done": self.done}

    async def reset(self, options: wire.Reset) -> dict[str, Any]:
        async with self._busy:
            self._check_open()
            task = self.task = await self._catalogue.pick(options)
            await self._stop()
            session = self._session = ReplayingSession(self._catalogue.make_env, task)
            self.episode_id, self.done = options.episode_id or str(uuid4()), False
            self._steps, self._results, self._player = 0, [], None
            try:
                opening = await session.start()
                env = session.env
                self._opening = [text_of(message) for message in opening]
                self._limit = env.max_turns if options.max_turns is None else options.max_turns
                timeout = min(max([env.timeout, *(t.timeout or 0 for t in session.tools.values())]), LONGEST_TIMEOUT)
                seen = {"opening": opening, "max_turns": env.max_turns, "timeout": timeout, "result": ""}
                if given := {name: tool.given for name, tool in session.tools.items() if tool.given}:
                    seen["task_tools"] = given
                return await self._observe(session, seen, env.done)
            except Exception as error:
                raise await self._failure(session, error) from None
            finally:
                self._used = monotonic()

    async def step(self, data: dict[str, Any]) -> dict[str, Any]:
        native = self._catalogue.shape.action
        action = wire.checked(native, data).call() if native and "type" not in data else wire.checked(wire.ACTION, data)
        async with self._busy:
            self._check_open()
            if isinstance(action, wire.ListTools):
                return {"observation": {"tools": await self._tools()}, "reward": None, "done": self.done}
            session = self._session
            if session is None or self.done:
                trouble = "There is no episode" if session is None else "The episode is over"
                raise Refused(f"{trouble}. Send a reset first.", "EXECUTION_ERROR")
            if isinstance(action, wire.RandomMove):
                self._check_player(action)
            try:
                return await self._take(session, action)
            except Exception as error:
                raise await self._failure(session, error) from None
            finally:
                self._used = monotonic()

    async def close(self) -> None:
        self._closed = True
        async with self._busy:
            await self._stop()

    async def _take(self, session: Session, action: Any) -> dict[str, Any]:
        match action:
            case wire.CallTool():
                reply = Reply(calls=(ToolCall(name=action.tool_name, arguments=action.arguments),))
            case ToolCall():
                reply = Reply(calls=(action,))
            case wire.Say():
                reply = Reply(text=action.text)
            case wire.WholeTurn():
                return await self._play(session, action.turn(), all_results=True)
            case wire.Malformed():
                reply = Reply(calls=(ToolCall(error=action.error),))
            case wire.End():
                return await self._observe(session, {"result": ""}, True)
            case _:
                move = await self._random_move(session, action)
                return {"observation": {"move": move}, "reward": None, "done": False}
        return await self._play(session, Turn(reply=reply))

    async def _play(self, session: Session, turn: Turn, *, all_results: bool = False) -> dict[str, Any]:
        self._steps += 1
        reply, response = turn.reply, await session.take(turn)
        result = "\n".join(map(text_of, response.messages)) if response.messages else None
        seen: dict[str, Any] = {"result": result, "error": None}
        if all_results:
            seen["results"] = response.messages
        if reply.calls:
            seen["tool_name"] = reply.calls[0].name
        if not response.well_formed:
            kind = "invalid_args" if seen.get("tool_name") in session.tools else "tool_not_found"
            seen["error"] = {"error_type": kind, "message": (result or "the turn is malformed").removeprefix("Error: ")}
        if result and self._catalogue.shape.fields:
            self._results.append(result)
        return await self._observe(session, seen, session.env.done or self._steps == self._limit)

    async def _observe(self, session: Session, seen: dict[str, Any], over: bool) -> dict[str, Any]:
        for name, read in self._catalogue.shape.fields.items():
            seen[name] = read(session.env, self._opening, self._results)
        if shown := digests_in("".join(self._opening) if "opening" in seen else str(seen["result"])):
            seen["images"] = {digest: data_url(file_of(digest)) for digest in shown}
        if earned := await session.reward_so_far():
            seen["reward_so_far"] = earned
        if not over:
            return {"observation": seen, "reward": 0.0 if self._steps else None, "done": False}
        try:
            score = await session.score()
            reward, verdict = score.reward, {"solved": score.solved, "reward_parts": score.parts}
            verdict |= {} if score.judged else {"solved_reported": False}
        except Exception as error:
            log.warning("Task %r has no reward: %r", session.task.id, describe(error))
            reward, verdict = None, {"solved": False, "reward_parts": {}, "failure": describe(error)}
        await self._stop()
        return {"observation": seen | verdict, "reward": reward, "done": True}

    async def _tools(self) -> list[dict[str, Any]]:
        """Tools are known only after a reset, so with no episode another session does one."""
        self._used = monotonic()
        if self._session is not None:
            tools = self._session.tools.values()
            return [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in tools]
        other = ServerSession(self._catalogue)
        try:
            await other.reset(wire.Reset(seed=0))
            return await other._tools()
        finally:
            await other.close()

    async def _random_move(self, session: Session, action: wire.RandomMove) -> dict[str, Any] | None:
        """As a `turn` action. None if the player has no more."""
        if action.rng is not None or self._player is None:
            rng = Random()
            rng.setstate((rng.VERSION, tuple(action.rng or ()), None))
            script = (type(session.env) if defines(session.env, "random") else Env).random(session.env, rng)
            self._player = ScriptedPlayer(session, script)
        try:
            return wire.WholeTurn.of(await self._player.act([{"role": "user", "content": action.heard}])).model_dump()
        except Stop as stop:
            if stop.outcome == Outcome.ENV_ERROR:
                raise RunError(str(stop)) from stop
            return None

    def _check_player(self, action: wire.RandomMove) -> None:
        if action.rng is None and self._player is None:
            raise Refused("The first random move of an episode needs rng.")

    def _check_open(self) -> None:
        if self._closed:
            raise Refused("The session was closed.", "SESSION_ERROR")

    async def _failure(self, session: Session, error: Exception) -> Refused:
        """The environment failed, so its episode ends with no score."""
        log.warning("Task %r failed: %r", session.task.id, describe(error))
        await self._stop()
        return Refused(describe(error), "EXECUTION_ERROR")

    async def _stop(self) -> None:
        if self._session is not None and not self.done:
            self.done = True
            with suppress(Exception):  # A failure to tidy up changes no verdict.
                await self._session.close()
