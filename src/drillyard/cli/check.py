from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from drillyard.cli.findings import conclude
from drillyard.cli.options import EnvArgs, EnvName, Json, json_output, stdout_to_stderr
from drillyard.core.errors import InputError, suggest
from drillyard.report.terminal import Terminal

if TYPE_CHECKING:
    from drillyard.evaluation.audit.findings import Finding


def command(
    env: EnvName,
    env_args: EnvArgs = None,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="P", help="Also play groups with this model, run folder, endpoint URL or scripted player."
        ),
    ] = None,
    waive: Annotated[list[str] | None, typer.Option(metavar="CHECK", help="A check that may fail.")] = None,
    as_json: Json = False,
) -> None:
    """Audit an environment before training on it. Exit 1 if a check fails."""
    from drillyard.evaluation.audit.findings import Check

    if unknown := next((name for name in waive or () if name not in get_args(Check)), None):
        raise InputError(f"No check {unknown!r} can be waived. {suggest(unknown, get_args(Check))}")
    output = json_output() if as_json else None
    with stdout_to_stderr():
        findings = [finding.waived(waive or ()) for finding in _audit(env, env_args or [], policy)]
    conclude(findings, output, env=env)


def _audit(env: str, assignments: list[str], policy: str | None) -> list["Finding"]:
    from drillyard.evaluation.audit.policy import GROUPS, policy_findings
    from drillyard.evaluation.audit.searched import searched
    from drillyard.evaluation.audit.suites import audit
    from drillyard.pipeline.policies import check_policy, open_env, rollout_for
    from drillyard.training.settings import GrpoSettings

    (source, own), terminal = open_env(env, assignments), Terminal()
    recipe = None if policy is None else check_policy(policy, source) or own
    findings = [
        replace(finding, message=f"{name}: " * bool(name) + finding.message).waived(own.waive if own else ())
        for name, member in source.members().items()
        for finding in audit(member)
    ]
    if any(found.check == "starts" and found.status == "fail" for found in findings):
        return findings
    for name, member in source.members(trained=True).items():
        if not (own and own.members().get(name, own).has_reward_model()):
            best = searched(member)
            findings.append(replace(best, message=f"{name}: " * bool(name) + best.message))
    if policy is None:
        return findings
    grpo = recipe.grpo if recipe else GrpoSettings()
    rollout = rollout_for(policy, source, terminal, like=own, as_trained=True, temperature=grpo.temperature)
    with terminal.progress("playing groups", GROUPS * grpo.group_size) as advance:
        return findings + policy_findings(source, rollout, grpo.group_size, advance)
