"""Who holds what. One module for each allocator turns what the cluster says into allocations."""

from collections.abc import Callable

from gputally.model.allocation import Holdings, Sharing
from gputally.sharing import device_plugin, dra, hami, kai, mps, volcano
from gputally.sharing.facts import Facts, Findings

ALLOCATORS: tuple[Callable[[Facts, Findings], None], ...] = (
    device_plugin.allocate,
    dra.allocate,
    hami.allocate,
    volcano.allocate,
    kai.allocate,  # last, since it takes over what its reservation pods were given
)

# What the allocators read of a pod. The first value seen of each pinned key holds for the pod's
# life, so that a tenant cannot edit its bill.
VARIABLES = mps.VARIABLES
PINNED = (*hami.ANNOTATIONS, *volcano.ANNOTATIONS, *kai.ANNOTATIONS, kai.GROUP_LABEL)
ANNOTATIONS = frozenset({*PINNED, hami.MIG_ANNOTATION, kai.RESERVED_CARD})


def holdings(facts: Facts) -> Holdings:
    found = Findings()
    for allocate in ALLOCATORS:
        allocate(facts, found)
    cluster = facts.cluster
    sharing: dict[str, Sharing] = {}
    if cluster.node is not None and cluster.allocatable is not None:
        for card in facts.cards:
            whole = "mig" if card.mig_slices else found.sharing.get(card.uuid, "exclusive")
            sharing[card.uuid] = whole
    return Holdings(
        allocations=tuple(found.allocations.values()),
        sharing=sharing,
        mps_cards=frozenset(uuid for uuid, mode in found.sharing.items() if mode == "mps"),
        settled=frozenset(
            pod.uid
            for pod in facts.live_pods
            if sharing
            and pod.uid in cluster.grants
            and cluster.grants[pod.uid].final
            and pod.uid not in found.unresolved
        ),
        unlisted=frozenset(found.unlisted),
    )
