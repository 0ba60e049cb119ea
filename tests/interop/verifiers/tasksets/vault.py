"""Tasks with a tool server that they all share."""

import verifiers.v1 as vf

__all__ = ["Vault"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def code_of(self, door: int) -> str:
        """Look up a door's code."""
        return str(door * 7)


class Door(vf.Task[vf.TaskData]):
    @vf.reward
    async def opened(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == str(self.data.idx * 7))


class Vault(vf.Taskset[Door, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig())]

    def load(self):
        return [Door(vf.TaskData(prompt=f"Door {n}"), self.config.task) for n in range(10)]


if __name__ == "__main__":
    Tools.run()
