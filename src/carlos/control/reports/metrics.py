"""The box's figures for Prometheus. No label holds a member's name, so the series are bounded."""

from collections import Counter as Count
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from carlos.db.journal.journal import Event, EventKind
from carlos.db.meter.tables import COUNT, EGRESS, REQUESTS
from carlos.engine.instances import Instances
from carlos.model import usage
from carlos.model.lifecycle import Cause, Ending, State
from carlos.model.timers import Status

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics(Collector):
    def __init__(self, instances: Instances) -> None:
        self._instances = instances
        self._meter = instances.services.meter
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, meaning: str, label: str = "", *values: str) -> Counter:
            made = Counter(f"carlos_{name}", meaning, [label] if label else [], registry=registry)
            for value in values:
                made.labels(value)  # so that the first increase is seen
            return made

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"carlos_{name}", meaning, buckets=_BUCKETS, registry=registry)

        self._awake = counter("awake_seconds", "Instances' awake time.", "cause", *usage.CAUSES)
        self._wakes = counter("wakes", "Awake periods begun.", "cause", *Cause)
        self._sleeps = counter("sleeps", "Awake periods ended.", "ending", *Ending)
        self._ticks = counter("ticks", "Ticks delivered.", "status", *Status)
        self._snapshots = counter("snapshots", "Snapshots taken.")
        self._counts = {
            REQUESTS: counter("requests", "Visitors' requests that reached an app."),
            EGRESS: counter("egress_bytes", "Bytes of responses to visitors."),
        }
        self._starts = histogram("wake_seconds", "From a wake until the app answered.")
        self._lateness = histogram("tick_lateness_seconds", "From an occurrence until its tick.")

    async def render(self) -> bytes:
        await self._meter.catch_up()
        return generate_latest(self._registry)

    def hear(self, event: Event) -> None:
        data = event.data
        match event.kind:
            case EventKind.WOKE:
                self._wakes.labels(data["cause"]).inc()
            case EventKind.READY:
                self._starts.observe(data["seconds"])
            case EventKind.SLEPT:
                self._sleeps.labels(data["ending"]).inc()
            case EventKind.SAVED:
                self._snapshots.inc()
            case EventKind.TICK:
                self._ticks.labels(data["status"]).inc()
                if data["attempt"] == 1 and data["timer_kind"] == "schedule":
                    sent = event.at + data["seconds"] - data["handler_seconds"]
                    self._lateness.observe(max(0, sent - data["occurrence"]))

    def count(self, measure: str, amount: float) -> None:
        if measure in self._counts:
            self._counts[measure].inc(amount)
        elif not measure.startswith(COUNT):
            self._awake.labels(usage.without_timer(measure)).inc(amount)

    def collect(self) -> Iterator[Metric]:
        states = Count(instance.state.shown for instance in self._instances.living.values())
        instances = GaugeMetricFamily("carlos_instances", "Instances.", labels=["state"])
        for state in (state for state in State if state is not State.SUSPENDED):
            instances.add_metric([state], states[state])
        yield instances
        memory = sum(counter.memory for counter in self._meter.open)
        yield GaugeMetricFamily("carlos_memory_bytes", "Awake instances' memory (PSS).", memory)
        owned = [instance.state for instance in self._instances.owned.values()]
        now = self._instances.services.clock.utc()
        oldest = min((one.behind_since or now for one in owned), default=now)
        yield GaugeMetricFamily(
            "carlos_upload_lag_seconds",
            "The age of the oldest save not in the store.",
            now - oldest,
        )
        behind = [one.unconfirmed_since or now for one in owned if one.is_behind]
        yield GaugeMetricFamily(
            "carlos_behind", "Instances whose acknowledged writes could be lost.", len(behind)
        )
        yield GaugeMetricFamily(
            "carlos_behind_seconds",
            "The longest time for which one of those has been behind.",
            now - min(behind, default=now),
        )
        problems = sum(bool(one.problem) for one in owned)
        yield GaugeMetricFamily(
            "carlos_unsaved", "Instances whose data is damaged or cannot be saved.", problems
        )
