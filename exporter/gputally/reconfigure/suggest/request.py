"""From a request to a suggestion."""

from dataclasses import dataclass, replace

from gputally.clients.prometheus import Prometheus
from gputally.errors import InputError
from gputally.reconfigure.cluster import ClusterClient, NodeSelection
from gputally.reconfigure.suggest.advice import Suggestion, suggest
from gputally.reconfigure.suggest.history import read_history
from gputally.reconfigure.suggest.sizing import Policy


@dataclass(frozen=True)
class SuggestionRequest:
    nodes: NodeSelection
    window: float  # seconds in which to seek the peaks
    policy: Policy
    matchers: tuple[str, ...] = ()  # in PromQL, for the series of this cluster

    def __post_init__(self) -> None:
        if self.policy.least_history > self.window:
            fix = "shorten it, or look further back"
            raise InputError("--min-history is longer than --last", fix)


async def read_suggestion(
    cluster: ClusterClient, prometheus: Prometheus, request: SuggestionRequest
) -> Suggestion:
    history = await read_history(prometheus, request.window, ",".join(request.matchers))
    state = await cluster.read_state(await cluster.select(request.nodes))
    return suggest(replace(state, pending=await cluster.pods_on("")), history, request.policy)
