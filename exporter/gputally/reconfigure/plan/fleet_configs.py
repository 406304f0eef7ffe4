"""One mig-parted file that serves every node as its own file did.

mig-manager generates a file on each node, with no device filter where that node's cards are alike.
So all-balanced means one thing on an A100 node and another on an H100 node.
"""

from typing import NamedTuple

import msgspec

from gputally.reconfigure import config_maps, mig_config
from gputally.reconfigure.components import Component
from gputally.reconfigure.errors import ChangeError
from gputally.reconfigure.mig_config import Catalogue, Entry, meaning
from gputally.reconfigure.objects import Node, Ref
from gputally.reconfigure.outcome import PRODUCT
from gputally.reconfigure.setups import nvidia_setup_on
from gputally.reconfigure.state import ClusterState


class _Member(NamedTuple):
    selected: str
    catalogue: Catalogue
    pci_ids: set[str]


def pci_ids_on(state: ClusterState, manager: Component, node: Node) -> set[str] | None:
    """The IDs that the node's MIG cards may have; None if they are not known."""
    is_generated = config_maps.uses_generated(state, manager, node)
    if is_generated:
        catalogue = config_maps.catalogue_of(state, manager, node)
        entries = (entry for entries in catalogue.values() for entry in entries)
        if named := mig_config.filtered_ids(entries):  # its MIG cards differ, and it lists them
            return named
    view = state.views.get(node.name)
    if view and view.cards:
        sliced = (card.model for card in view.cards if card.instances)
        if not all(map(mig_config.pci_ids_of, sliced)):
            return None
        models = [card.model for card in view.cards]
    elif is_generated:  # the label names one model, and the file shows that there is no other
        models = [node.label(PRODUCT).partition("-MIG-")[0]]
    else:
        models = _models_by_labels(state, node)
    return {pci_id for model in models for pci_id in mig_config.pci_ids_of(model)} or None


def _models_by_labels(state: ClusterState, node: Node) -> list[str]:
    try:
        setup = nvidia_setup_on(state, node)
        return list(setup.models) if setup else []
    except ChangeError:
        return []


def combined_catalogue(state: ClusterState, manager: Component) -> Catalogue:
    """The operator's built-in configs, with the meaning that each has on each node's cards."""
    ref = Ref(manager.namespace, config_maps.OPERATORS_MIG_CONFIGS)
    static = mig_config.parse(state.data(ref).get(mig_config.KEY, ""))
    members = [
        _Member(
            node.label(mig_config.LABEL),
            config_maps.catalogue_of(state, manager, node),
            pci_ids_on(state, manager, node) or set(),
        )
        for node in state.nodes
        if manager.may_serve(node)
    ]
    names = dict.fromkeys(name for member in members for name in member.catalogue)
    return static | {name: _combine(name, members, static.get(name, [])) for name in names}


def _combine(name: str, members: list[_Member], static: list[Entry]) -> list[Entry]:
    # Where like cards disagree, as under two drivers, a node that runs on this config has its way.
    holders = [member for member in members if name in member.catalogue]
    holders.sort(key=lambda member: member.selected != name)
    first = holders[0].catalogue[name]
    if all(meaning(member.catalogue[name]) == meaning(first) for member in holders):
        return first
    by_id: dict[str, list[Entry]] = {}
    for member in holders:
        for pci_id in member.pci_ids:
            by_id.setdefault(pci_id, mig_config.entries_for(member.catalogue[name], pci_id))
    for pci_id in mig_config.filtered_ids(static):  # for nodes that join later
        by_id.setdefault(pci_id, mig_config.entries_for(static, pci_id))
    return _grouped([entry for pci_id in sorted(by_id) for entry in by_id[pci_id]]) or first


def _grouped(entries: list[Entry]) -> list[Entry]:
    """The entries, with one for all that differ only in their filters."""
    groups: dict[str, Entry] = {}
    for entry in entries:
        bare = msgspec.structs.replace(entry, device_filter=None)
        group = groups.setdefault(repr(meaning([bare])), bare)
        group.device_filter = group.filters + entry.filters
    return list(groups.values())
