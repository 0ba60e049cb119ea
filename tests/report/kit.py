"""Run folders written with no model, from episodes that are made to order."""

from drillyard.core.episode import Episode, Outcome, Reply, Score, Task, Turn
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import episode_metrics, record_of
from drillyard.runs.results import played_as, ranking, stage_result

HOSTILE = '</script><img src=x onerror="document.title=1"><b>[red]x[/red]\x1b[2J\u202e $\\frac$ {0} café 日本 🟩'
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")

TINY = {"steps": 3, "tasks_per_step": 2, "group_size": 3, "max_turn_tokens": 4, "learning_rate": 0.01}
TOOLS = ({"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}},)


def episode(number, solved, *, text="", outcome=Outcome.FINISHED):
    task = Task(id=f"task-{number}{text}", difficulty=("easy", "hard")[number % 2] + text)
    results = ({"role": "tool", "content": f"noted{text}"},)
    said = f"answer {'right' if solved else 'wrong'} {number}{text}"
    turn = Turn(reply=Reply(), raw=said, sampled_tokens=(1, 2), sampler_logprobs=(-0.5, -0.3), results=results)
    opening = ({"role": "system", "content": "Be right."}, {"role": "user", "content": f"question {number}{text}"})
    if outcome == Outcome.ENV_ERROR:
        return Episode(task=task, outcome=outcome, opening=opening, turns=(turn,), error=f"it broke{text}")
    score = Score(reward=0.1 + solved, parts={"right": float(solved), f"style{text}": 0.1}, solved=solved)
    return Episode(task=task, outcome=outcome, opening=opening, tools=TOOLS, turns=(turn,), score=score)


def metrics(step, episodes=None, stage="grpo", **changes):
    """A GRPO step, healthy but for the `changes`."""
    episodes = episodes or [episode(n, n % 2 == 0) for n in range(32)]
    flat = {"flat_groups": 0.25, "flat_all_solved": 0.0, "flat_all_failed": 0.25, "logprob_gap": 1e-5}
    return {"stage": stage, "kind": "grpo", "step": step, "seconds": 1.0} | episode_metrics(episodes) | flat | changes


def new_run(path):
    folder = RunFolder(path)
    folder.create('model = "some/model"\nenv = "some.py:Env"\n', None)
    return folder


def add_step(folder, step, episodes, stage="grpo", **changes):
    records = [{"step": step, "group": 0} | record_of(each) for each in episodes]
    folder.log_step(metrics(step, episodes, stage, **changes), records)


def add_stage(folder, name, episodes, sampled=None):
    """`episodes` are greedy."""

    def played(own, temperature, split):
        records, decoding = [record_of(each) for each in own], {"temperature": temperature, "grammar": False}
        earlier = {stage["name"]: list(folder.episodes_of(played_as(stage, decoding))) for stage in folder.stages()}
        about = {"decoding": decoding, "episodes_file": folder.write_evaluation(name, records, split)}
        return about | episode_metrics(own) | stage_result(records, earlier) | ranking(records)

    steps = sum(row["stage"] == name for row in folder.metrics())
    entry = {"name": name, "kind": name, "steps": steps, "seconds": 60.0, "checkpoint": None}
    also = {"also": {"sampled": played(sampled, 1.0, "sampled.eval")}} if sampled else {}
    folder.write_stages([*folder.stages(), entry | played(episodes, 0.0, "eval") | also])


def learned_run(path, text=""):
    """Of 20 tasks, 0 to 4 are solved before. After, 1 to 15 are; 18 runs out of tokens, and 19 is excluded."""
    folder = new_run(path)
    add_stage(folder, "baseline", [episode(n, n < 5, text=text) for n in range(20)])
    for step in range(1, 7):
        add_step(folder, step, [episode(100 + n, n < step + 1, text=text) for n in range(8)])
    endings = {18: Outcome.OUT_OF_TOKENS, 19: Outcome.ENV_ERROR}
    after = [episode(n, 0 < n < 16, text=text, outcome=endings.get(n, Outcome.FINISHED)) for n in range(20)]
    add_stage(folder, "grpo", after)
    return folder


def disagreeing_run(path, greedy=6):
    """Of 40 tasks, 28 are solved greedily before and `greedy` after. Under sampling, 8 before and 36 after."""
    folder = new_run(path)
    add_stage(folder, "baseline", *([episode(n, n < solved) for n in range(40)] for solved in (28, 8)))
    add_step(folder, 1, [episode(100 + n, n < 4) for n in range(8)])
    add_stage(folder, "grpo", *([episode(n, n < solved) for n in range(40)] for solved in (greedy, 36)))
    return folder
