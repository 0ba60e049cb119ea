"""A program that runs one environment of verifiers 0.4. It imports nothing of ours, so any Python can run it.

It is a process of its own because graders set alarms, and off the main thread verifiers scores every answer as wrong.
It reads JSON lines: the environment's config, then an episode to play on each. It writes the tasks, then the results.
"""

import asyncio
import json
import os
import sys
from typing import Any, TextIO

import verifiers.v1 as vf

_ENDLESS_TASKS = 2000


def load(given: dict[str, Any]) -> tuple[Any, str]:
    """The environment, and the name of the agent that the model plays."""
    config = vf.resolve_env_config(given)
    agents = {name: agent for name, agent in config if isinstance(agent, vf.AgentConfig)}
    if len(ours := [name for name, agent in agents.items() if agent.client is None]) != 1:
        raise ValueError(f"the model plays one of {', '.join(agents)}. Give each other one a `client` and a `model`")
    harnesses, chosen = config.agent_harnesses(), {}
    for name, agent in agents.items():
        # Left to itself, verifiers gives an agent a shell in a paid sandbox. We give it a plain chat on this machine.
        harness = harnesses[name]
        if "runtime" not in given.get(name, {}) and agent.runtime == vf.PrimeConfig():
            if agent.harness is None and harness.id == "bash":
                harness = vf.harness_config_type("null")(id="null")
            if vf.load_harness(harness).EXECUTES_CODE:
                raise ValueError(f"the harness {harness.id} runs the model's code. Say where, with {name}.runtime.type")
            chosen[name] = agent.model_copy(update={"harness": harness, "runtime": vf.SubprocessConfig()})
    return vf.load_environment(config.model_copy(update=chosen)), ours[0]


async def reward_of(env: Any, agent: str, task: Any, url: str) -> dict[str, float]:
    client = vf.EvalClientConfig(base_url=url, api_key_var="DRILLYARD_NO_KEY")
    episode = await env.run_episode(task, vf.ModelContext(model="drillyard", client=client))
    if not env.complete(episode):
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise RuntimeError(errors[-1].message if errors else "the episode did not complete")
    traces = [trace for trace in episode.traces if trace.agent.name == agent]
    if len(traces) != 1:
        raise RuntimeError(f"{agent} ran {len(traces)} times in one episode, and training needs it to run once")
    if unscored := [name for name, reward in traces[0].rewards.items() if reward is None]:
        raise RuntimeError(f"the reward {unscored[0]} was not scored")
    return {name: reward.value for name, reward in traces[0].rewards.items()}


async def serve(requests: TextIO, answers: TextIO) -> None:
    def say(**answer: Any) -> None:
        print(json.dumps(answer), file=answers, flush=True)

    async def play(number: int, task: int, url: str) -> None:
        try:
            say(number=number, result=await reward_of(env, agent, tasks[task], url))
        except Exception as error:
            say(number=number, error=str(error))

    try:
        env, agent = load(json.loads(requests.readline())["config"])
        tasks = list(env.taskset if env.taskset.bounded else env.taskset.take(_ENDLESS_TASKS))
    except Exception as error:
        # verifiers calls a taskset "not found" also when it is one of the taskset's own imports that is missing.
        say(number=0, error=f"{error} The cause: {error.__cause__}" if error.__cause__ else str(error))
        return
    async with env.serving():
        say(number=0, result=[t.data.model_dump(mode="json", exclude={"idx"}, exclude_defaults=True) for t in tasks])
        playing: set[asyncio.Task[None]] = set()
        while line := await asyncio.to_thread(requests.readline):
            playing.add(episode := asyncio.create_task(play(**json.loads(line))))
            episode.add_done_callback(playing.discard)
        for episode in playing:
            episode.cancel()
        await asyncio.gather(*playing, return_exceptions=True)


if __name__ == "__main__":
    # Keep the two pipes from the environment's code, and from the programs that it starts.
    pipes = os.fdopen(os.dup(0), encoding="ascii"), os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    asyncio.run(serve(*pipes))
