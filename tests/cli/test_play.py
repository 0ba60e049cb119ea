import os
import pty
import re
import signal
import subprocess
import time
from textwrap import dedent

import pytest

from tests.cli.kit import ROOT, command, drillyard, environment, in_process

NOTEBOOK = '''
    from pathlib import Path
    from drillyard import Env, tool

    class Notebook(Env):
        timeout = 0.5

        def reset(self, task):
            self.pages = []
            return "[bold]Write\\x1b[2J caf\\xe9"

        @tool
        def write(self, text: str) -> str:
            """Write a page."""
            self.pages.append(text)
            return f"Wrote {text!r}"

        def reward(self):
            return {"pages": len(self.pages)}

        def close(self):
            Path(__file__).with_name("closed").touch()
'''


@pytest.fixture
def notebook(tmp_path):
    (tmp_path / "notebook.py").write_text(dedent(NOTEBOOK))
    return f"{tmp_path / 'notebook.py'}:Notebook"


def test_a_person_repeats_the_oracles_game_without_torch():
    watched = drillyard("play", "wordle", "--policy", "oracle", "--seed", 3)
    words = re.findall(r'> guess\(word="(\w+)"\)', watched.stdout)
    played = drillyard("play", "wordle", "--seed", 3, stdin="\r\n\n".join(words), PYTHONPROFILEIMPORTTIME="1")
    assert played.returncode == watched.returncode == 0
    assert played.stdout.partition("\n\n")[2] == watched.stdout.partition("\n\n")[2]
    ending = "G G G G G\nYou won.\n\nreward: 1.000 (win 0.700, legal 0.100, consistent 0.100, narrowed 0.100)\n"
    assert played.stdout.endswith(f"{ending}solved: yes\n")
    assert "guess(word)  Guess a word." in played.stdout
    assert " drillyard.rollout.loop\n" in played.stderr and not re.search(r"\| +(torch|transformers)\n", played.stderr)


def test_slips_cost_no_turn():
    done = drillyard("play", "tests.toys:Guess", stdin="fly\nanswer\nanswer x\necho hi\nanswer 11\n")
    assert len(done.stderr.splitlines()) == 3
    assert "hi\n> answer(digit=11)\nNoted\n\nreward: 0.100 (right 0.000, answered 0.100)\nsolved: no" in done.stdout


def test_a_plain_reply():
    assert drillyard("play", "tests.toys:Letters", stdin="abc\n").stdout.endswith("reward: 1.000\nsolved: yes\n")


def test_end_of_input_scores_and_closes_and_text_stays_text(notebook, tmp_path):
    done = drillyard("play", notebook, stdin="```\na\n\n  b\n```\n```\nlost", PYTHONIOENCODING="ascii")
    assert done.returncode == 0 and (tmp_path / "closed").exists()
    assert r"[bold]Write\x1b[2J caf\xe9" in done.stdout
    assert done.stdout.count(r"Wrote 'a\n\n  b'") == 1 and "reward: 1.000 (pages 1.000)" in done.stdout
    assert "not sent" in done.stderr


@pytest.mark.parametrize(("key", "status"), [("ctrl-c", 130), ("ctrl-d", 0)])
def test_at_a_terminal_there_is_no_time_limit_and_leaving_closes(notebook, tmp_path, key, status):
    keyboard, terminal = pty.openpty()
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command("play", notebook), cwd=ROOT, env=environment(), **pipes) as process:
        try:
            assert any("Write\\x1b" in line for line in process.stdout)
            time.sleep(0.7)
            os.write(keyboard, b"slowly\n")
            assert any("Wrote 'slowly'" in line for line in process.stdout)
            process.send_signal(signal.SIGINT) if key == "ctrl-c" else os.write(keyboard, b"\x04")
            assert process.wait(60) == status
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
        assert process.stderr.read().replace(">", "").strip() == ("Stopped." if status else "")
    assert (tmp_path / "closed").exists()


def test_an_environments_failure_is_no_score():
    done = drillyard("play", "tests.toys:BrokenGrader", "--policy", "oracle")
    assert done.returncode == 1 and "the grader is down" in done.stderr and "reward" not in done.stdout


def test_bad_input_exits_2():
    done = drillyard("play", "tests.toys:Guess", "--policy", "novice")
    assert (done.returncode, done.stdout) == (2, "") and "has no novice player" in done.stderr


def test_watching_a_model(tiny):
    done = in_process("play", "tests.toys:Letters", "--policy", tiny(), "--seed", 0)
    assert done.exit_code == 0 and re.search(r"\nGo \d+\n> .*\nreward: 0\.\d+\nsolved: no\n", done.stdout, re.DOTALL)
