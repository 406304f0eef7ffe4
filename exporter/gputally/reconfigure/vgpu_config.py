"""The per-node file that HAMi's and Volcano's plugins share, and what they register."""

import json
from typing import Any, NamedTuple

import msgspec

from gputally.reconfigure import ControlError
from gputally.reconfigure.objects import Node
from gputally.sharing import hami, volcano
from gputally.sharing.resources import Resources

KEY = "config.json"
DEFAULT_MODE = "hami-core"
DEFAULT_SPLIT = 10


class Registered(NamedTuple):
    mode: str
    split: int
    memory: int  # MiB after scaling; Volcano divides it by a factor


class Settings(msgspec.Struct):
    """Zero and "" stand for the global default."""

    mode: str = msgspec.field(name="operatingmode", default="")
    split: int = msgspec.field(name="devicesplitcount", default=0)
    memory_scaling: float = msgspec.field(name="devicememoryscaling", default=0)


def registered(node: Node, allocator: str) -> list[Registered]:
    """For each card, as the running plugin announced it."""
    annotations = node.metadata.annotations
    if allocator == "volcano":
        rows = volcano.parse_register(annotations.get("volcano.sh/node-vgpu-register", ""))
        return [Registered(each.mode or DEFAULT_MODE, each.split, each.memory) for each in rows]
    keys = sorted(key for key in annotations if key.endswith("/node-nvidia-register"))
    newest = min(keys, key=lambda key: not key.startswith("hami.io/"), default="")
    cards = hami.parse_register(annotations.get(newest, ""))
    return [Registered(each.mode or DEFAULT_MODE, each.count, each.devmem) for each in cards]


def count_resource(node: Node, allocator: str) -> str:
    """Installs rename it, and then it is known by its amount."""
    usual = (Resources().hami if allocator == "hami" else Resources().volcano).count
    devices = sum(each.split for each in registered(node, allocator))
    alike = [e for e in node.status.allocatable if "/" in e and node.allocatable(e) == devices]
    return alike[0] if devices and len(alike) == 1 and not node.allocatable(usual) else usual


def _load(text: str) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
        entries = msgspec.convert(document.get("nodeconfig") or [], list[dict[str, Any]])
        msgspec.convert(entries, list[Settings])
    except msgspec.DecodeError as error:
        raise ControlError(f"the plugin's {KEY} cannot be read ({error}); correct it") from error
    return document | {"nodeconfig": entries}


def entry_of(text: str, node: str) -> str:
    """The node's entry as JSON, or ""."""
    entries = [each for each in _load(text)["nodeconfig"] if each.get("name") == node]
    if len(entries) > 1:
        raise ControlError(f"the plugin's {KEY} names it {len(entries)} times; keep one entry")
    return json.dumps(entries[0]) if entries else ""


def settings_of(entry: str) -> Settings:
    return msgspec.json.decode(entry or "{}", type=Settings)


def updated(entry: str, node: str, settings: Settings) -> str:
    """The entry with those of the settings that are set. Its other fields stay."""
    given = {key: value for key, value in msgspec.to_builtins(settings).items() if value}
    return json.dumps({"name": node} | json.loads(entry or "{}") | given)


def with_entry(text: str, node: str, entry: str) -> str:
    """The file with that entry for the node, or with none."""
    if entry_of(text, node) == entry:
        return text
    document = _load(text)
    entries = document["nodeconfig"]
    place = next((n for n, each in enumerate(entries) if each.get("name") == node), len(entries))
    entries[place : place + 1] = [json.loads(entry)] if entry else []
    return json.dumps(document, indent=2) + "\n"
