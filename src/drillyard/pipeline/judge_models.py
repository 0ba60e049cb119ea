"""Loading a recipe's judges and simulated user."""

from collections.abc import Sequence
from typing import Any

from drillyard.engine.samplers.base import Sampling
from drillyard.engine.spec import AgentSpec, Decoding
from drillyard.interop.judges import HelperSettings, RubricJudge, SimulatedUser, check_columns
from drillyard.interop.openai import is_endpoint
from drillyard.interop.sources import Source
from drillyard.pipeline.recipe import Recipe
from drillyard.rollout.policy import Policy
from drillyard.runs.answers import Answers

_LOCAL_TOKENS, _LOCAL_CONTEXT = 1024, 32_768


def add_judges_and_user(recipe: Recipe, sources: Sequence[Source]) -> Answers:
    """Give them to each source. They put their answers in what is returned."""
    for source in sources if recipe.judges or recipe.user else ():
        held_out = source.listed("eval") if recipe.eval.episodes else ()
        check_columns(recipe.judges, recipe.user, [*source.listed("train"), *held_out])
    answers, agents = Answers(), dict[str, Any]()

    def policy(settings: HelperSettings, *, grammar: bool) -> Policy:
        if is_endpoint(settings.model):
            from drillyard.interop.openai.client import Completions
            from drillyard.interop.openai.policy import EndpointPolicy

            server = Completions(settings.model)
            return EndpointPolicy(server=server, temperature=settings.temperature, max_turn_tokens=settings.max_tokens)
        from drillyard.pipeline.frozen_models import load_frozen  # It loads torch.

        decoding = Decoding(
            sampling=Sampling(temperature=settings.temperature),
            max_turn_tokens=settings.max_tokens or _LOCAL_TOKENS,
            max_episode_tokens=_LOCAL_CONTEXT,
            grammar=grammar,
        )
        if settings.model not in agents:
            agents[settings.model] = load_frozen(AgentSpec(name=settings.model, held_out=decoding), recipe.compute)
        return (agents[settings.model].with_grammars() if grammar else agents[settings.model]).policy(decoding)

    judges = [RubricJudge(j, policy(j, grammar=True), answers, calls=not is_endpoint(j.model)) for j in recipe.judges]
    user = SimulatedUser(recipe.user, policy(recipe.user, grammar=False), answers) if recipe.user else None
    for source in sources:
        source.add_models(judges, user)
    return answers
