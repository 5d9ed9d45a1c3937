"""Launches that belong together, such as a web process with its sidecars and commands."""

from dataclasses import dataclass

from carlos.base.process.networks import Network


@dataclass(eq=False)
class Group:
    """What its launches share. The first of them makes it, and it ends with the last."""

    launches: int = 0
    cgroup: str | None = None  # the name of the one above each launch's own
    network: Network | None = None

    async def leave(self) -> None:
        self.launches -= 1
        if not self.launches:
            network, self.cgroup, self.network = self.network, None, None
            if network:
                await network.close()
