import json
from contextlib import ExitStack

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from drillyard import Task
from drillyard.interop.openenv.server import sessions as pool
from drillyard.interop.openenv.wire import MAX_MESSAGE_BYTES
from tests.interop.openenv.kit import Tally, ask, call, eventually, serve, step

ADD = call("add", amount=1)


@pytest.fixture(scope="module")
def host():
    with serve() as running:
        yield running


def post(host, path, **body):
    return host.http.post(path, json=body)


def test_each_socket_has_its_own_episode(host):
    with ExitStack() as stack:
        sockets = {seed: stack.enter_context(host.socket()) for seed in range(100, 132)}
        for seed, socket in sockets.items():
            ask(socket, "reset", seed=seed)
        for turn in (1, 2):
            for seed, socket in sockets.items():
                socket.send(json.dumps({"type": "step", "data": call("add", amount=-seed)}))
            for seed, socket in sockets.items():
                assert json.loads(socket.recv(20))["data"]["observation"]["result"] == f"{seed}:{-seed * turn}"


def test_only_the_last_step_has_a_reward_and_the_turn_limit_ends_an_episode(host):
    with host.socket() as socket:
        for seed, rewards in ((2, [None, 1.0]), (9, [None, None, None, 0.0])):
            ask(socket, "reset", seed=seed)
            steps = [step(socket, ADD) for _ in rewards]
            assert [(each["reward"], each["done"]) for each in steps] == [(r or 0, r is not None) for r in rewards]
            assert steps[-1]["observation"]["solved"] is (seed == 2)


def test_a_step_before_reset_or_after_done_is_refused(host):
    with host.socket() as socket:
        assert step(socket, ADD) == {"message": "There is no episode. Send a reset first.", "code": "EXECUTION_ERROR"}
        ask(socket, "reset", seed=1)
        assert step(socket, ADD)["reward"] == 1.0
        assert step(socket, ADD)["message"] == "The episode is over. Send a reset first."
        assert not ask(socket, "reset", seed=1)["done"]


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ('{"type": "reset", "data": {"sed": 1}}', "no option 'sed'. Did you mean 'seed'?"),
        ('{"type": "reset", "data": {"seed": "x"}}', "seed: "),
        ('{"type": "reset", "data": {"task_id": "x"}}', "has no task 'x'"),
        ("[]", "must be a JSON object"),
        (b'{"type": "state"}', "not a binary one"),
        ('{"type": "step", "data": {"type": "reply", "text": "\\ud800"}}', "lone surrogate"),
        ("{", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ('{"type": "fly"}', "No message type 'fly'"),
        ('{"type": "step", "data": []}', "data must be a JSON object"),
        ('{"type": "step", "data": {}}', "An action needs a type"),
        ('{"type": "step", "data": {"type": ["x"]}}', "type: "),
        ('{"type": "step", "data": {"type": "call_tool"}}', "tool_name: Field required"),
        ('{"type": "step", "data": {"type": "random"}}', "needs rng"),
    ],
)
def test_a_bad_message_is_explained_and_the_episode_goes_on(host, message, said):
    with host.socket() as socket:
        ask(socket, "reset", seed=2)
        step(socket, ADD)
        socket.send(message)
        answer = json.loads(socket.recv(20))
        assert answer["type"] == "error" and said in answer["data"]["message"]
        assert ask(socket, "state")["step_count"] == 1 and step(socket, ADD)["reward"] == 1.0


def test_a_bad_call_is_the_players_mistake_and_spends_a_step(host):
    with host.socket() as socket:
        ask(socket, "reset", seed=2)
        errors = [step(socket, action)["observation"]["error"] for action in (call("add"), call("reset"))]
        assert errors == [
            {"error_type": "invalid_args", "message": "missing argument amount"},
            {"error_type": "tool_not_found", "message": "no tool named reset"},
        ]
        assert ask(socket, "state")["step_count"] == 2


def test_an_environments_failure_is_never_scored(host):
    with host.socket() as socket:
        for action, said in ((call("add", amount=13), "unlucky"), (call("echo", text="a", delay=5), "time limit")):
            ask(socket, "reset", seed=2)
            assert said in step(socket, action)["message"]
            assert "is over" in step(socket, {"type": "end"})["message"]
        ask(socket, "reset", seed=2)
        step(socket, call("add", amount=-1))
        last = step(socket, {"type": "end"})
        assert last["done"] and last["reward"] is None and "reward is None" in last["observation"]["failure"]


def test_http_keeps_state_by_id_or_else_for_the_latest_episode():
    with serve() as host:
        assert post(host, "/step", action=ADD).status_code == 409
        first, second = (post(host, "/reset", seed=seed).json()["episode_id"] for seed in (2, 7))
        with host.socket() as socket:
            ask(socket, "reset", seed=50)
            assert post(host, "/step", action=ADD).json()["observation"]["result"] == "7:1"
        assert [post(host, "/step", action=ADD, episode_id=first).json()["reward"] for _ in "ab"] == [0.0, 1.0]
        assert host.http.get("/state").json() == {"episode_id": second, "step_count": 1, "done": False}
        assert host.http.get("/state", params={"episode_id": first}).json()["done"]
        refused = [{"episode_id": first}, {"episode_id": "other"}, {"episode_id": ""}, {"episode": second}]
        assert [post(host, "/step", action=ADD, **more).status_code for more in refused] == [409, 409, 409, 422]
        assert post(host, "/reset", sed=1).status_code == post(host, "/reset", task_id="x").status_code == 422
        assert host.http.post("/step", content=b"\xff").status_code == 400
        assert post(host, "/step", action=ADD).json()["observation"]["result"] == "7:2"
        assert host.http.post("/reset").status_code == 200
    assert not Tally.living


def test_mcp_lists_tools_at_any_time_and_calls_them_in_an_episode(host):
    def rpc(method, **params):
        return post(host, "/mcp", jsonrpc="2.0", id=7, method=method, params=params).json()

    session = rpc("openenv/session/create")["result"]["session_id"]
    assert [tool["name"] for tool in rpc("tools/list", session_id=session)["result"]["tools"]] == ["add", "echo"]
    add = {"session_id": session, "name": "add", "arguments": {"amount": 3}}
    assert "Send a reset first" in rpc("tools/call", **add)["error"]["message"]
    post(host, "/reset", episode_id=session, seed=3)
    result = rpc("tools/call", **add)["result"]
    assert (result["content"], result["reward"]) == ([{"type": "text", "text": "3:3"}], 1.0)
    assert rpc("openenv/session/close", session_id=session)["result"]["closed"] and session not in host.seats
    assert rpc("fly")["error"]["code"] == -32601


def test_the_home_page_states_the_limits_and_messages_are_held_to_theirs(host):
    assert host.http.get("/").json()["limits"] == {"sessions": 64, "idle_seconds": 60, "message_bytes": 2**20}
    assert host.http.post("/reset", content=b" " * (MAX_MESSAGE_BYTES + 1)).status_code == 413
    with host.socket() as socket:
        socket.send('{"type": "state"}'.ljust(MAX_MESSAGE_BYTES))
        assert json.loads(socket.recv(20))["type"] == "state"
        with pytest.raises(ConnectionClosed):
            socket.send('{"type": "state"}'.ljust(MAX_MESSAGE_BYTES + 1))
            socket.recv(20)


def test_a_full_server_says_so_and_only_spent_http_episodes_give_way(monkeypatch):
    with serve(sessions=2) as host, host.socket() as held:
        ask(held, "reset", seed=1)
        post(host, "/reset", seed=1)
        with host.socket() as late:
            assert json.loads(late.recv(20))["data"]["code"] == "CAPACITY_REACHED"
        assert post(host, "/reset").status_code == 503
        assert post(host, "/step", action=ADD).json()["done"]
        assert post(host, "/reset", seed=5).status_code == 200
        monkeypatch.setattr(pool, "ABANDONED_SECONDS", 0.0)
        assert post(host, "/reset").status_code == 200
        assert step(held, ADD)["reward"] == 1.0


def test_idle_and_dropped_sessions_are_closed():
    with serve(idle=0.5) as host, host.socket() as idle:
        before = set(Tally.living)
        ask(idle, "reset")
        episode = post(host, "/reset").json()["episode_id"]
        with host.socket() as dropped:
            ask(dropped, "reset")
        with pytest.raises(ConnectionClosed, match=r"idle for over 0\.5 s"):
            idle.recv(20)
        eventually(lambda: not host.seats and Tally.living <= before)
        assert "has expired" in post(host, "/step", action=ADD, episode_id=episode).json()["detail"]


def test_a_token_guards_all_but_the_home_page_and_health():
    with serve(token="sesame") as host:
        assert host.http.get("/").status_code == host.http.get("/health").status_code == 200
        for given, status in (("", 401), ("Bearer sesam", 401), ("Basic sesame", 401), ("Bearer sesame", 200)):
            headers = {"Authorization": given}
            assert host.http.post("/reset", headers=headers).status_code == status
            assert host.http.get("/state", headers=headers).status_code == status
        with pytest.raises(InvalidStatus, match="403"):
            host.socket()
        with host.socket(additional_headers={"Authorization": "Bearer sesame"}) as socket:
            assert not ask(socket, "reset")["done"]


def test_without_a_token_only_the_servers_own_pages_may_play(host):
    with pytest.raises(InvalidStatus, match="403"):
        host.socket(origin="http://other.invalid")
    assert host.http.post("/reset", headers={"Origin": "http://other.invalid"}).status_code == 403
    with host.socket(origin=host.url) as socket:
        assert not ask(socket, "reset")["done"]


def test_neither_state_nor_the_list_of_tasks_gives_an_answer_away():
    class Riddle(Tally):
        def tasks(self, split):
            return [Task(id=str(n), split=split, data={"answer": word}) for n, word in enumerate(["oak", "elm", "oak"])]

    with serve(Riddle) as host, host.socket() as socket:
        ask(socket, "reset", episode_id="mine")
        assert ask(socket, "state") == {"episode_id": "mine", "step_count": 0, "done": False}
        listed = post(host, "/Riddle/tasks", split="eval").json()["tasks"]
        assert [task["data"] for task in listed] == [{"content": 0}, {"content": 1}, {"content": 0}]
