"""What a node shows once a configuration is in effect, and how a real node differs from that."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gputally.model import Record
from gputally.model.text import as_text
from gputally.reconfigure import ControlError, mig_config, vgpu_config
from gputally.reconfigure.cluster import NodeView
from gputally.reconfigure.components import TITLES, Role
from gputally.reconfigure.geometry import Layout, is_sliced, spell, spell_cards
from gputally.reconfigure.objects import Node
from gputally.reconfigure.plugin_config import PluginConfig
from gputally.sharing.reconfiguration import MIG_STATE_LABEL

GPU = "nvidia.com/gpu"
MPS_CAPABLE = "nvidia.com/mps.capable"
PRODUCT = "nvidia.com/gpu.product"


class Outcome(Record, frozen=True, omit_defaults=True):
    summary: str
    plugin: Role
    capacity: dict[str, int] | None = None  # None where it cannot be foretold
    labels: dict[str, str] = {}
    layouts: tuple[Layout, ...] | None = None
    hami_mode: str = ""
    split: int = 0
    memory_mib: tuple[int, ...] = ()  # that HAMi registers for each card

    @property
    def is_mps(self) -> bool:
        return self.labels.get(MPS_CAPABLE) == "true"


def devices(layouts: Sequence[Layout], strategy: str) -> Counter[str]:
    """By resource name, before any sharing. The plugin crashes on what this refuses."""
    if not is_sliced(layouts):
        return Counter({GPU: len(layouts)})
    if strategy == "none":
        raise ControlError("MIG strategy none offers no MIG instance")
    profiles = [name for layout in layouts for name in layout or ()]
    if not profiles:
        raise ControlError("MIG without an instance offers no GPU")
    if strategy == "single":
        if len(set(profiles)) != 1 or not all(layouts):
            raise ControlError("MIG strategy single needs one profile, on every card")
        return Counter({GPU: len(profiles)})
    found = Counter(f"nvidia.com/mig-{name.replace('+', '.')}" for name in profiles)
    return found + Counter(GPU for each in layouts if each is None)


def nvidia_outcome(layouts: Sequence[Layout], config: PluginConfig, strategy: str) -> Outcome:
    sliced = is_sliced(layouts)
    if config.method == "mps" and (sliced or strategy == "mixed"):
        raise ControlError(f"MPS cannot run {'on MIG' if sliced else 'under MIG strategy mixed'}")
    capacity, labels = {}, {MPS_CAPABLE: str(config.method == "mps").lower()}
    offered = devices(layouts, strategy)
    for resource, count in sorted(offered.items()):
        replicas = config.replicas.get(resource, 1)
        capacity[resource + (".shared" if replicas > 1 and config.rename else "")] = (
            count * replicas
        )
        labels[f"{resource}.replicas"] = str(replicas)
        labels[f"{resource}.sharing-strategy"] = config.method if replicas > 1 else "none"
        if resource != GPU or strategy != "mixed":  # then it counts sliced cards too
            labels[f"{resource}.count"] = str(count)
    most = max((config.replicas.get(each, 1) for each in offered), default=1)
    summary = summarise(spell_cards(layouts) if sliced else [], config.method, most)
    return Outcome(summary, "nvidia", capacity, labels, tuple(layouts))


def summarise(layouts: list[str], method: str, replicas: int) -> str:
    parts = [" ".join(["mig", *layouts])] if layouts else []
    parts += [f"{method} with {replicas} replicas"] if replicas > 1 else []
    return ", ".join(parts) or "exclusive"


def vgpu_outcome(view: NodeView, mode: str, split: int, cards: int) -> Outcome:
    plugin = view.plugin.role
    if mode == "mig":  # the count then follows from the geometries that the plugin allows
        return Outcome("mig on demand", plugin, hami_mode=mode)
    capacity = {vgpu_config.count_resource(view.node, plugin): cards * split}
    summary = f"{mode} with split {split}"
    return Outcome(summary, plugin, capacity, hami_mode=mode, split=split)


def in_effect(view: NodeView) -> Outcome:
    """What the node shows now, whatever is configured."""
    node, plugin = view.node, view.plugin.role
    if plugin != "nvidia":
        cards = vgpu_config.registered(node, plugin)
        if not cards:
            return Outcome("nothing registered", plugin, node.capacity)
        return vgpu_outcome(view, cards[0].mode, cards[0].split, len(cards))
    if view.real_layouts:
        layouts = spell_cards(view.real_layouts) if is_sliced(view.real_layouts) else []
    else:
        profiles = (each.partition("/mig-")[2] for each in _resources(node))
        layouts = list(filter(None, (*profiles, _single_profile(node))))
    config = labelled_config(node)
    summary = summarise(layouts, config.method, max(config.replicas.values(), default=1))
    if not node.capacity and not view.plugin.assumed:
        summary = "no GPU offered"
    return Outcome(as_text(summary), plugin, node.capacity, layouts=view.real_layouts)


def labelled_config(node: Node) -> PluginConfig:
    """The sharing that GPU feature discovery's labels show."""
    counts = {each: node.label(f"{each}.replicas") for each in _resources(node)}
    replicas = {each: int(n) for each, n in counts.items() if n.isdecimal() and int(n) > 1}
    is_mps = node.label(MPS_CAPABLE) == "true" or node.label(f"{GPU}.sharing-strategy") == "mps"
    method = "none" if not replicas else "mps" if is_mps else "time-slicing"
    return PluginConfig("", method, replicas, any(e.endswith(".shared") for e in node.capacity))


def _resources(node: Node) -> list[str]:
    return [each.removesuffix(".shared") for each in node.capacity] or [GPU]


def _single_profile(node: Node) -> str:
    return node.label(PRODUCT).removesuffix("-SHARED").partition("-MIG-")[2]


def mismatches(wanted: Outcome, view: NodeView) -> list[str]:
    """Empty once the node shows all of `wanted`."""
    found = [*_capacity(wanted, view), *_components(wanted, view)]
    found += (_labels if wanted.plugin == "nvidia" else _registration)(wanted, view)
    return [*found, *_instances(wanted, view)]


def _capacity(wanted: Outcome, view: NodeView) -> Iterator[str]:
    node = view.node
    if wanted.capacity is None:
        if not node.allocatable(vgpu_config.count_resource(node, wanted.plugin)):
            yield "no GPU is allocatable"
        return
    for resource in sorted({*wanted.capacity, *node.capacity}):
        found, expected = node.allocatable(resource), wanted.capacity.get(resource, 0)
        if found != expected:
            yield f"allocatable {resource} is {found}, not {expected}"


def _components(wanted: Outcome, view: NodeView) -> Iterator[str]:
    roles: list[Role] = [wanted.plugin, "mps"] if wanted.is_mps else [wanted.plugin]
    if any(each.assumed for each in view.known):
        return
    if not wanted.is_mps and view.pods_of("mps"):  # it keeps the cards to itself
        yield f"{TITLES['mps']} still runs"
    for role in roles:
        pods = view.pods_of(role)
        if not any(each.status.ready and not each.metadata.deletion_timestamp for each in pods):
            yield f"{TITLES[role]} is not ready"


def _labels(wanted: Outcome, view: NodeView) -> Iterator[str]:
    node = view.node
    if (state := node.label(MIG_STATE_LABEL)) in mig_config.BUSY_STATES:
        yield f"{MIG_STATE_LABEL} is {state}"
    if not node.label(PRODUCT):  # without GPU feature discovery there are no labels to compare
        return
    for key, expected in wanted.labels.items():
        found = node.label(key)
        newer = key.endswith((".sharing-strategy", "mps.capable")) and not wanted.is_mps
        if found != expected and (found or not newer):
            yield f"label {key} is {found or 'absent'}, not {expected}"
    if wanted.layouts and wanted.labels:
        # Under strategy single, one large instance to a card counts the same as the card itself.
        single = all(wanted.layouts) and f"{GPU}.count" in wanted.labels
        profile = (wanted.layouts[0] or ("",))[0].partition("+")[0] if single else ""
        if not _single_profile(node).startswith(profile) or (_single_profile(node) and not single):
            yield f"label {PRODUCT} is {node.label(PRODUCT)}, not of {profile or 'a whole card'}"


def _instances(wanted: Outcome, view: NodeView) -> Iterator[str]:
    if wanted.layouts is None or view.real_layouts is None:
        return
    if len(wanted.layouts) != len(view.real_layouts):
        yield f"the agent sees {len(view.real_layouts)} cards, not {len(wanted.layouts)}"
        return
    for index, (found, expected) in enumerate(zip(view.real_layouts, wanted.layouts, strict=True)):
        if not same_instances(found, expected):
            yield f"card {index} has MIG {as_text(spell(found))}, not {spell(expected)}"


def same_instances(first: Layout, second: Layout) -> bool:
    """NVML's name for an instance need not show +me."""
    if first is None or second is None:
        return first == second
    return sorted(e.partition("+")[0] for e in first) == sorted(e.partition("+")[0] for e in second)


def _registration(wanted: Outcome, view: NodeView) -> Iterator[str]:
    cards = vgpu_config.registered(view.node, wanted.plugin)
    if not cards:
        yield "the plugin has registered no card"
    for index, card in enumerate(cards):
        if wanted.hami_mode not in ("", card.mode):
            yield f"card {index} is registered in mode {as_text(card.mode)}, not {wanted.hami_mode}"
        elif wanted.split not in (0, card.split):
            yield f"card {index} is registered with split {card.split}, not {wanted.split}"
    for index, (card, mib) in enumerate(zip(cards, wanted.memory_mib, strict=False)):
        if abs(card.memory - mib) > 0.02 * mib:  # sources differ on the driver's reserve
            yield f"card {index} is registered with {card.memory} MiB, not {mib}"
