"""The organisation of a medium or hard task, and the runbook that describes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

from drillyard.envs.ops import words


@dataclass(frozen=True, kw_only=True)
class Team:
    name: str
    on_call: str
    channel: str


@dataclass(frozen=True, kw_only=True)
class Organisation:
    """`owners` is by service, `labels` by symptom, `priorities` by impact. `covers` and `moves` map old to new."""

    teams: tuple[Team, ...]
    owners: Mapping[str, Team]
    labels: Mapping[str, str]
    priorities: Mapping[str, str]
    channels: tuple[str, ...]
    release_channel: str
    heading: str
    public_types: tuple[str, ...]
    covers: Mapping[str, str]
    moves: Mapping[str, str]
    traps: bool

    def on_call(self, service: str) -> str:
        person = self.owners[service].on_call
        return self.covers.get(person, person)

    def current(self, channel: str) -> str:
        return self.moves.get(channel, channel)

    def runbook(self) -> str:
        blame = " Never blame a revert or a reverted commit." if self.traps else ""
        omit = " Leave out internal and reverted commits." if self.traps else ""
        sections = {
            "Triage": [
                "File one ticket, owned by the team's on-call person. Post its id in the team's channel.",
                *(f"{symptom}: label {label}" for symptom, label in self.labels.items()),
                *(f"{impact}: priority {priority}" for impact, priority in self.priorities.items()),
            ],
            "Incidents": [
                f"Blame the service's last commit before the alert.{blame}",
                "Page the team's on-call person with its id, and post the id in the team's channel.",
            ],
            "Releases": [
                f'Post one message in {self.release_channel} that starts with "{self.heading}".',
                f"List the ids of the {' and '.join(self.public_types)} commits since the last release.{omit}",
            ],
            "Services": [f"{service}: team {team.name}" for service, team in self.owners.items()],
            "Teams": [f"{team.name}: on call {team.on_call}, channel {team.channel}" for team in self.teams],
            "Notices": [
                *(f"{person} is away; {cover} covers." for person, cover in self.covers.items()),
                *(f"{old} has moved to {new}." for old, new in self.moves.items()),
            ],
        }
        return "\n\n".join("\n".join([title, *lines]) for title, lines in sections.items() if lines)


def channel_families(rng: Random, count: int) -> list[list[str]]:
    """Families of three near-miss names, in random order: a name does not show whether it is the one in use."""
    stems = rng.sample(words.CHANNEL_STEMS, count)
    return [[f"#{stem}-{ending}" for ending in rng.sample(words.CHANNEL_ENDINGS, 3)] for stem in stems]


def organisation(rng: Random, *, traps: bool) -> Organisation:
    """With `traps` it is larger, half of its on-call people are away, and some of its channels have moved."""
    team_count, service_count = (4, 8) if traps else (3, 5)
    families = channel_families(rng, team_count + 1)
    people = rng.sample(words.PEOPLE, 2 * team_count)
    teams = [
        Team(name=name, on_call=people.pop(), channel=families[index][0])
        for index, name in enumerate(rng.sample(words.TEAMS, team_count))
    ]
    owners = teams + rng.choices(teams, k=service_count - team_count)
    rng.shuffle(owners)
    return Organisation(
        teams=tuple(teams),
        owners=dict(zip(rng.sample(words.SERVICES, service_count), owners, strict=True)),
        labels=dict(zip(words.SYMPTOMS, rng.sample(words.LABELS, len(words.SYMPTOMS)), strict=True)),
        priorities=dict(zip(words.IMPACTS, rng.sample(words.PRIORITIES, len(words.IMPACTS)), strict=True)),
        channels=tuple(sorted(name for family in families for name in family)),
        release_channel=families[-1][0],
        heading=rng.choice(words.HEADINGS),
        public_types=tuple(rng.sample(words.PUBLIC_TYPES, 2)),
        covers={team.on_call: people.pop() for team in rng.sample(teams, 2)} if traps else {},
        moves={family[0]: family[1] for family in rng.sample(families, 2)} if traps else {},
        traps=traps,
    )
