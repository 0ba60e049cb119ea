"""Endless questions, graded by math-verify, which sets an alarm."""

from itertools import count

import verifiers.v1 as vf

__all__ = ["Halves"]


class Data(vf.TaskData):
    answer: str


class Half(vf.Task[Data]):
    @vf.reward(weight=2.0)
    async def solved(self, trace: vf.Trace) -> float:
        print("Graders print.")
        if trace.last_reply == "crash":
            raise OSError("no disk")
        return vf.verify_boxed_math_answer(trace.last_reply, self.data.answer)

    @vf.reward(weight=0.01)
    async def variety(self, trace: vf.Trace) -> float:
        return sum(trace.last_reply.encode()) % 50


class Config(vf.TasksetConfig):
    first: int = 1


class Halves(vf.Taskset[Half, Config]):
    INFINITE = True

    def load(self):
        for n in count(self.config.first):
            yield Half(Data(prompt=f"Half of {n}?", system_prompt="Box it.", answer=f"{n}/2"), self.config.task)
