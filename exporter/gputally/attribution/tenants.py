"""Containers, summed by tenant."""

from collections import defaultdict
from collections.abc import Iterable

from gputally.model import total
from gputally.model.allocation import Sharing
from gputally.model.snapshot import CardUsage, ContainerUsage, TenantUsage


def sum_by_tenant(cards: Iterable[CardUsage]) -> tuple[TenantUsage, ...]:
    groups: dict[tuple[str, str, str, Sharing, str], list[ContainerUsage]] = defaultdict(list)
    for card in cards:
        for each in card.containers:
            key = each.identity.tenant, each.namespace, card.model, card.sharing, each.mig_profile
            groups[key].append(each)
    return tuple(
        TenantUsage(
            *key,
            allocated_gpus=total([each.allocated_ratio for each in members]),
            compute_gpus=total([each.compute_ratio for each in members]),
            memory_used_bytes=total([each.memory_used_bytes for each in members]),
        )
        for key, members in groups.items()
    )
