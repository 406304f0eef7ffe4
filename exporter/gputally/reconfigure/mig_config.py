"""mig-parted's config file, and the node labels by which mig-manager is driven."""

import contextlib
import functools
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec
import yaml

from gputally.reconfigure import ControlError
from gputally.reconfigure.geometry import GEOMETRIES, Layout, geometry_of, is_sliced
from gputally.reconfigure.plugin_config import content_name

LABEL = "nvidia.com/mig.config"
BUSY_STATES = ("pending", "rebooting")
PAUSED = "paused-for-mig-change"
KEY = "config.yaml"
DISABLED = "all-disabled"
_EMPTY_FILE = "version: v1\nmig-configs: {}\n"


class Entry(msgspec.Struct, rename="kebab", forbid_unknown_fields=True, omit_defaults=True):
    devices: Literal["all"] | list[int]
    mig_enabled: bool
    mig_devices: dict[str, int] | None = None
    device_filter: str | list[str] | None = None

    def covers(self, index: int, model: str) -> bool:
        if self.devices != "all" and index not in self.devices:
            return False
        if not self.device_filter:
            return True
        filters = self.device_filter
        ids = {each[2:6].upper() for each in ([filters] if isinstance(filters, str) else filters)}
        geometry = geometry_of(model)
        return bool(geometry and ids.intersection(geometry.pci_ids.split()))

    @property
    def layout(self) -> Layout:
        return tuple(sorted(Counter(self.mig_devices).elements())) if self.mig_enabled else None


Catalogue = dict[str, list[Entry]]


class _File(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    version: Literal["v1"]
    mig_configs: Catalogue


@functools.lru_cache(maxsize=16)
def parse(text: str) -> Catalogue:
    try:
        return msgspec.convert(yaml.safe_load(text or _EMPTY_FILE), _File).mig_configs
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise ControlError(
            f"mig-manager's {KEY} is not valid ({str(error).splitlines()[0]}); "
            "correct it, since one bad entry breaks every config in it"
        ) from error


def resolve(catalogue: Catalogue, name: str, models: Sequence[str]) -> tuple[Layout, ...]:
    """What that config makes of each card."""
    if name not in catalogue:
        usable = [each for each in catalogue if try_resolve(catalogue, each, models)]
        raise ControlError(f"there is no MIG config {name}; for its cards use {', '.join(usable)}")
    layouts: list[Layout] = []
    for index, model in enumerate(models):
        found = {each.layout for each in catalogue[name] if each.covers(index, model)}
        if len(found) != 1:
            # mig-manager applies every entry that matches, and calls no match at all a success.
            fault = "gives several layouts to" if found else "has no entry for"
            raise ControlError(f"MIG config {name} {fault} card {index} ({model}); pick another")
        layouts += found
    return tuple(layouts)


def try_resolve(
    catalogue: Catalogue, name: str, models: Sequence[str]
) -> tuple[Layout, ...] | None:
    with contextlib.suppress(ControlError):
        return resolve(catalogue, name, models) if name in catalogue else None
    return None


def render(layouts: Sequence[Layout]) -> tuple[str, list[Entry]]:
    """A config that covers each card once, and its name."""
    if not is_sliced(layouts):
        return DISABLED, [Entry("all", mig_enabled=False)]
    entries = [
        Entry(
            [index for index, each in enumerate(layouts) if each == layout],
            mig_enabled=layout is not None,
            mig_devices=None if layout is None else dict(Counter(layout)),
        )
        for layout in dict.fromkeys(layouts)
    ]
    return content_name("mig", msgspec.json.encode(entries).decode()), entries


def usual() -> Catalogue:
    """The operator's built-in configs, for a cluster that shows none."""
    catalogue = dict([render([None])])
    for geometry in GEOMETRIES:
        names = [each.name for each in geometry.profiles]
        configs = {name.replace("+", "."): {name: geometry.most_of(name)} for name in names}
        larger = (name for name in names if name[0] in "23" and "+" not in name)
        configs["balanced"] = {names[0]: 2} | dict.fromkeys(larger, 1)
        cards = [f"0x{each}10DE" for each in geometry.pci_ids.split()]
        for name, instances in configs.items():
            catalogue.setdefault(f"all-{name}", []).append(Entry("all", True, instances, cards))
    return catalogue


def merge(catalogues: Iterable[Catalogue]) -> Catalogue:
    """Of several nodes' generated catalogues, whose entries each filter on their own cards."""
    merged: Catalogue = {}
    for catalogue in catalogues:
        for name, entries in catalogue.items():
            known = merged.setdefault(name, [])
            known += [each for each in entries if each not in known]
    return merged


def extend(text: str, configs: Catalogue) -> str:
    """The file with those of `configs` that it lacks. Its own lines and comments stay."""
    present = parse(text)
    missing = {name: entries for name, entries in configs.items() if name not in present}
    if not missing:
        return text
    if present:
        root: Any = yaml.compose(text, yaml.SafeLoader)
        key, value = next(pair for pair in root.value if pair[0].value == "mig-configs")
        lines = text.splitlines(keepends=True)
        added = textwrap.indent(_dump(missing), " " * value.value[0][0].start_mark.column)
        lines.insert(key.start_mark.line + 1, added)
        with contextlib.suppress(ControlError):  # a file in flow style has no line to add at
            if parse("".join(lines)) == present | missing:
                return "".join(lines)
    return _dump({"version": "v1", "mig-configs": present | missing})


def _dump(value: Any) -> str:
    return yaml.safe_dump(msgspec.to_builtins(value), sort_keys=False)
