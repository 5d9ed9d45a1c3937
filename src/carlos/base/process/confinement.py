"""All that keeps apps apart on this machine, and what it lacks for that."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from carlos.base.process.cgroups import NO_LIMITS, Cgroups, Limits
from carlos.base.process.isolation import NEEDS_USER_NAMESPACES, Isolation
from carlos.base.process.networks import Networks
from carlos.model.addresses import Address
from carlos.model.errors import CarlosError, Conflict
from carlos.model.reach import Destination

NEEDS_A_CGROUP = "give the box a cgroup, as systemd's `Delegate=cpu memory pids` does"
_LIMITS = {"memory": "memory limits", "pids": "process limits", "cpu": "processor shares"}


@dataclass(frozen=True)
class Confinement:
    isolation: Isolation | None = None
    cgroups: Cgroups = field(default_factory=Cgroups)
    limits: Limits = NO_LIMITS  # the operator's, for every launch
    networks: Networks | None = None
    networks_need: str = ""
    accepts_gaps: bool = False

    @classmethod
    def with_networks(
        cls,
        isolation: Isolation,
        cgroups: Cgroups,
        limits: Limits,
        edge: Address,
        allowed: Sequence[Destination] = (),
    ) -> "Confinement":
        """Networks are left out where the machine cannot make them."""
        if not isolation.has_own_mounts:
            return cls(isolation, cgroups, limits, None, NEEDS_USER_NAMESPACES)
        try:
            return cls(isolation, cgroups, limits, Networks(edge, allowed))
        except CarlosError as error:
            return cls(isolation, cgroups, limits, None, error.hint)

    def gaps(self) -> dict[str, str]:
        """What this machine cannot enforce, each with what would enforce it."""
        gaps = self.isolation.gaps() if self.isolation else {"isolation": "drop --no-isolation"}
        if self.isolation and not self.networks:
            gaps["separate networks"] = self.networks_need
        missing = (words for name, words in _LIMITS.items() if name not in self.cgroups.homes)
        return gaps | dict.fromkeys(missing, NEEDS_A_CGROUP)

    def require_whole(self, because: str) -> None:
        if (gaps := self.gaps()) and not self.accepts_gaps:
            raise Conflict(
                f"{because}, but this machine cannot keep apps apart ({', '.join(gaps)})",
                f"{'; '.join(dict.fromkeys(gaps.values()))}; or accept the risk with "
                "`serve --accept-weak-isolation`",
            )
