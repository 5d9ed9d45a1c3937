"""Runs the steps of one build, confined, with their output shown to whoever deploys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from carlos.base import progress
from carlos.base.process.interface import run_to_success
from carlos.base.process.isolation import Access
from carlos.base.process.launcher import Environment, Launch, Launcher
from carlos.base.process.networks import Account
from carlos.model.errors import CarlosError


class BuildFailed(CarlosError):
    code = "build_failed"
    http_status = 422


@dataclass(frozen=True)
class Steps:
    launcher: Launcher
    directory: Path
    environment: Environment
    access: Access
    timeout: float
    account: Account
    has_credentials: bool  # the operator's, for package indexes

    def allowing(self, *, read: Sequence[Path] = (), write: Sequence[Path] = ()) -> "Steps":
        access = replace(
            self.access, read=[*self.access.read, *read], write=[*self.access.write, *write]
        )
        return replace(self, access=access)

    def with_variables(self, variables: dict[str, str]) -> "Steps":
        merged = {**self.environment.variables, **variables}
        return replace(self, environment=replace(self.environment, variables=merged))

    def launch(self, command: Sequence[str | Path], *, is_shown: bool = True) -> Launch:
        output = _tell_output if is_shown else lambda _: None
        return Launch(
            command, self.directory, self.environment, output, self.access, account=self.account
        )

    async def run(self, what: str, command: Sequence[str | Path]) -> None:
        process = self.launcher.launch(self.launch(command))
        if failure := await run_to_success(process, self.timeout):
            error = BuildFailed(f"{what} {failure}")
            error.output = process.last_output()
            raise error


def _tell_output(text: str) -> None:
    progress.tell({"output": text})
