"""The DCGM source: MIG activity from the node's dcgm-exporter, for cards that have no GPM."""

import asyncio
import contextlib

import aiohttp
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from gputally.clients.replies import read_up_to
from gputally.model.hardware import Card
from gputally.sources.health import Health

# Before dcgm-exporter 4.9.0, and since.
METRICS = ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO")
MAX_REPLY_BYTES = 16 * 2**20

Activity = dict[tuple[str, int], float]  # by card UUID and GPU instance


def parse(text: str) -> Activity:
    activity = {}
    for line in text.split("\n"):
        if not line.startswith(METRICS):
            continue
        with contextlib.suppress(ValueError, KeyError, IndexError):  # a whole card's, or malformed
            sample = next(iter(text_string_to_metric_families(line))).samples[0]
            labels = {name.lower(): value for name, value in sample.labels.items()}
            if sample.name in METRICS and 0 <= sample.value <= 1:
                activity[labels["uuid"], int(labels["gpu_i_id"])] = float(sample.value)
    return activity


class Dcgm:
    def __init__(self, url: str, period: float) -> None:
        self.health = Health("dcgm")
        self._url = URL(url) if URL(url).path != "/" else URL(url).with_path("/metrics")
        self._period = period
        self._activity: Activity = {}
        self._needed = False

    def complete(self, card: Card) -> Card:
        """The card, with DCGM's activity for the instances that NVML gave none for."""
        if not card.up or all(each.activity is not None for each in card.instances):
            return card
        self._needed = True
        instances = tuple(
            replace(each, activity=self._activity.get((card.uuid, each.gpu_instance)))
            if each.activity is None
            else each
            for each in card.instances
        )
        return replace(card, instances=instances)

    async def run(self) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as session:
            while True:
                await self._poll(session)
                await asyncio.sleep(self._period)

    async def _poll(self, session: aiohttp.ClientSession) -> None:
        shown = self._url.with_user(None).with_query(None)
        try:
            self._activity = parse(await self._fetch(session))
        except (aiohttp.ClientError, TimeoutError) as error:
            self._activity = {}
            reason = getattr(error, "status", None) or type(error).__name__
            self.health.fail(f"cannot read {shown} ({reason}); check --dcgm-url and dcgm-exporter")
            return
        if self._needed and not self._activity:
            self.health.fail(f"{shown} has no MIG activity; enable {METRICS[0]} in dcgm-exporter")
        else:
            self.health.ok()
        self._needed = False

    async def _fetch(self, session: aiohttp.ClientSession) -> str:
        async with session.get(self._url, raise_for_status=True, allow_redirects=False) as response:
            if (body := await read_up_to(response, MAX_REPLY_BYTES)) is None:
                raise aiohttp.ClientPayloadError
        return body.decode(errors="replace")
