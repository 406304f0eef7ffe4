"""Questions to the Prometheus HTTP API, in the names that the agent gave its labels."""

import asyncio
import json
import math
import re
from collections import defaultdict
from collections.abc import Awaitable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec

from gputally.chargeback.client import Client
from gputally.chargeback.period import DAY, SECOND, Window
from gputally.chargeback.usage import Labels
from gputally.files import InputError
from gputally.model.text import as_text

T = TypeVar("T")

_MAX_QUERY_SPAN = 32 * DAY
# For Thanos and VictoriaMetrics; the others ignore them. Replicas are merged here, not there.
_WHOLE_AND_RAW = [
    ("partial_response", "false"),
    ("max_source_resolution", "0s"),
    ("dedup", "false"),
    ("deny_partial_response", "1"),
    ("nocache", "1"),
]
_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|`[^`]*`"""
_MATCHER = rf"\s*([a-zA-Z_][a-zA-Z0-9_]*)\s*(=~|!~|!=|=)\s*({_STRING}|[^\s,\"'`{{}}=~]+)\s*(?:,|$)"


class Metric(NamedTuple):
    name: str
    matcher: str = ""


class _Series(msgspec.Struct, gc=False):
    metric: Labels
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class _Result(msgspec.Struct):
    result: list[_Series]


class _Reply(msgspec.Struct, Generic[T], rename="camel"):
    status: Literal["success"]
    data: T
    warnings: list[str] | None = None
    is_partial: bool = False


def parse_selector(text: str, flag: str = "--selector") -> list[str]:
    """The matchers in `cluster="a",env=~"b|c"`. Braces and simple quotes are optional."""
    text = text.strip()
    body = text[1:-1].strip() if text.startswith("{") and text.endswith("}") else text
    matchers, at = [], 0
    while at < len(body):
        if not (match := re.compile(_MATCHER).match(body, at)):
            raise InputError(f"{flag}: cannot read {body[at:]!r}; write it like 'cluster=\"eu-1\"'")
        name, operator, value = match.groups()
        matchers.append(name + operator + (value if value[0] in "\"'`" else _quote(value)))
        at = match.end()
    return sorted(matchers)


async def gather(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like asyncio's, but the first failure ends the other jobs."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Store:
    def __init__(self, client: Client, matchers: Sequence[str] = ()) -> None:
        self.name = client.name
        self._client = client
        self._matchers = matchers
        self._stored_as: dict[str, set[str]] = defaultdict(set)  # a scraper may set `node` itself

    async def series(self, metric: Metric, window: Window) -> list[Labels]:
        """From the index, with labels as stored. It makes their nodes known to the other calls."""
        query = [("start", _time(window[0])), ("end", _time(window[1]))]
        query.append(("match[]", self._selector(metric)))
        found = await self._ask("series", query, _Reply[list[Labels]])
        for labels in found:
            self._stored_as[exposed(labels, "node")].add(labels.get("node", ""))
        return found

    async def instant(self, promql: str) -> list[tuple[Labels, float]]:
        data = await self._ask("query", [("query", promql)], _Reply[_Result])
        return [(each.metric, float(each.value[1])) for each in data.result if each.value]

    async def samples(
        self, metric: Metric, window: Window, nodes: Collection[str]
    ) -> list[tuple[Labels, list[int]]]:
        """The time of every sample."""
        query = f"{self._selector(metric, nodes)}[{window[1] - window[0]}ms]"
        data = await self._ask(
            "query", [("query", query), ("time", _time(window[1]))], _Reply[_Result]
        )
        return [
            (each.metric, [round(at * SECOND) for at, value in each.values if value != "NaN"])
            for each in data.result
            if exposed(each.metric, "node") in nodes
        ]

    async def reduce(
        self,
        function: Literal["min", "max"],
        metric: Metric,
        by: Sequence[str],
        wanted: Mapping[Window, Collection[str]],
    ) -> list[tuple[tuple[str, ...], dict[Window, float]]]:
        """The least or greatest sample in each window, for each value of `by`, node first.

        `wanted` names the nodes for each window. The server does the work, and merges replicas on
        the way. One key can come several times, and with more windows than its node wanted.
        """
        names = [(f"exported_{name}", name) for name in by]
        grouping = ",".join(map(",".join, names))

        def key_of(labels: Labels) -> tuple[str, ...]:  # as `exposed`, which is too slow here
            return tuple([labels.get(renamed) or labels.get(name, "") for renamed, name in names])

        async def ask(run: list[Window]) -> list[tuple[tuple[str, ...], dict[Window, float]]]:
            nodes = {node for window in run for node in wanted[window]}
            selector = self._selector(metric, nodes)
            (start, end), step = run[0], run[1][1] - run[0][1] if len(run) > 1 else 0
            # Query frontends round a range's start to its step, so ask at round times.
            shift = end % step if step else 0
            samples = f"{selector}[{end - start}ms]" + (f" offset -{shift}ms" if shift else "")
            query = [("query", f"{function} by({grouping})({function}_over_time({samples}))")]
            if step:
                query += [("start", _time(end - shift)), ("end", _time(run[-1][1] - shift))]
                query += [("step", _time(step))]
            else:
                query += [("time", _time(end))]
            data = await self._ask("query_range" if step else "query", query, _Reply[_Result])
            by_time = {window[1] - shift: window for window in run}
            return [
                (key, self._points(each, by_time, metric))
                for each in data.result
                if (key := key_of(each.metric))[0] in nodes
            ]

        runs = list(_runs(each for each in wanted if wanted[each]))
        # A range query reads all that lies between its windows, which two are not worth.
        singles = [[window] for run in runs if len(run) <= 2 for window in run]
        replies = await gather(map(ask, [*singles, *(run for run in runs if len(run) > 2)]))
        return [each for reply in replies for each in reply]

    def _points(
        self, series: _Series, by_time: dict[int, Window], metric: Metric
    ) -> dict[Window, float]:
        points = {}
        for at, text in [series.value] if series.value else series.values:
            window, value = by_time.get(round(at * SECOND)), float(text)
            if window is None:
                raise InputError(
                    f"{self.name} answered for other times than were asked; "
                    "query it without a cache or proxy that rounds them"
                )
            if not 0 <= value < math.inf:
                node = exposed(series.metric, "node")
                raise InputError(
                    f"{metric.name} of node {node!r} is {value}, which no agent serves; "
                    f"leave it out with --selector {f'node!={_quote(node)}'!r}"
                )
            points[window] = value
        return points

    def _selector(self, metric: Metric, nodes: Collection[str] = ()) -> str:
        matchers = [*self._matchers, metric.matcher] if metric.matcher else [*self._matchers]
        if nodes:
            names = sorted({name for node in nodes for name in self._stored_as[node]})
            escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", name) for name in names)
            matchers.append(f"node=~{_quote('|'.join(escaped))}")
        return f"{metric.name}{{{','.join(matchers)}}}"

    async def _ask(self, route: str, query: list[tuple[str, str]], shape: type[_Reply[T]]) -> T:
        body = await self._client.get(f"/api/v1/{route}", [*query, *_WHOLE_AND_RAW])
        try:
            reply = msgspec.json.decode(body, type=shape)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{self.name} does not answer as the Prometheus HTTP API does; check the URL"
            ) from error
        warnings = [each for each in reply.warnings or () if not each.startswith("PromQL info")]
        if warnings or reply.is_partial:
            reason = as_text(warnings[0], 300) if warnings else "isPartial"
            raise InputError(
                f"{self.name} gave a partial reply ({reason}); try again when all its stores are up"
            )
        return reply.data


def exposed(labels: Labels, name: str) -> str:
    """Without honor_labels, a scraper renames the agent's labels that clash with its own."""
    return labels.get(f"exported_{name}") or labels.get(name, "")


def _runs(windows: Iterable[Window]) -> Iterator[list[Window]]:
    """Windows of one length at one spacing, which a single range query can answer."""
    run: list[Window] = []
    for start, end in sorted(set(windows), key=lambda each: (each[1] - each[0], each)):
        if run and not (
            end - start == run[0][1] - run[0][0]
            and end - run[0][0] <= _MAX_QUERY_SPAN
            and (end - run[-1][1]) % SECOND == 0
            and (len(run) == 1 or end - run[-1][1] == run[1][1] - run[0][1])
        ):
            yield run
            run = []
        run.append((start, end))
    if run:
        yield run


def _time(millis: int) -> str:
    return f"{millis / SECOND:.3f}".removesuffix(".000")


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
