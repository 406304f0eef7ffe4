"""Where MIG instances can lie on each card. mig-parted checks only a layout's syntax."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gputally.reconfigure import ControlError

# A card's profiles, sorted. None is MIG off; () is MIG on without an instance.
Layout = tuple[str, ...] | None


class Profile(NamedTuple):
    name: str
    slices: int  # of compute
    width: int  # in memory slices
    starts: tuple[int, ...]

    @property
    def takes_media(self) -> bool:
        return self.name.endswith("+me")


class Geometry(NamedTuple):
    name: str
    pattern: str  # of the product name, with dashes for spaces
    pci_ids: str
    usable_gib: float  # a little under what the whole card's instance gets
    profiles: tuple[Profile, ...]  # smallest first

    @property
    def whole(self) -> Profile:
        return self.profiles[-1]

    def memory_of(self, profile: Profile) -> int:
        return int(self.usable_gib * 2**30) * profile.width // self.whole.width

    def fits(self, layout: Iterable[str]) -> bool:
        by_name = {each.name: each for each in self.profiles}
        wanted = sorted((by_name[name] for name in layout), key=lambda each: -each.width)
        return (
            sum(each.slices for each in wanted) <= self.whole.slices
            and sum(each.takes_media for each in wanted) <= 1
            and _can_place(tuple(wanted), 0)
        )

    def most_of(self, name: str) -> int:
        return max(n for n in range(1, self.whole.slices + 1) if self.fits([name] * n))

    def check(self, layout: Sequence[str]) -> None:
        names = [each.name for each in self.profiles]
        for name in layout:
            if name not in names:
                others = [e.name for e in GEOMETRIES if any(p.name == name for p in e.profiles)]
                whose = f"a profile of the {others[0]}, not" if others else "no profile"
                raise ControlError(f"{name} is {whose} of the {self.name}; use {', '.join(names)}")
        if not self.fits(layout):
            rules = "; ".join(
                f"{each.name} takes {each.width} from {'/'.join(map(str, each.starts))}"
                + (", one +me to a card" if each.takes_media else "")
                for each in self.profiles
                if each.name in layout
            )
            raise ControlError(
                f"{spell(tuple(layout))} does not fit the {self.name}, which has "
                f"{self.whole.slices} compute and {self.whole.width} memory slices ({rules}); "
                "ask for fewer or smaller instances"
            )


@functools.cache
def _can_place(profiles: tuple[Profile, ...], taken: int) -> bool:
    if not profiles:
        return True
    places = ((2 ** profiles[0].width - 1) << start for start in profiles[0].starts)
    return any(not taken & place and _can_place(profiles[1:], taken | place) for place in places)


def _seven_slices(one: int, two: int, four: int, eight: int) -> tuple[Profile, ...]:
    """From the gigabytes in the names of the profiles with that many memory slices."""
    return (
        Profile(f"1g.{one}gb", 1, 1, tuple(range(7))),
        Profile(f"1g.{one}gb+me", 1, 1, tuple(range(7))),
        Profile(f"1g.{two}gb", 1, 2, (0, 2, 4, 6)),
        Profile(f"2g.{two}gb", 2, 2, (0, 2, 4)),
        Profile(f"3g.{four}gb", 3, 4, (0, 4)),
        Profile(f"4g.{four}gb", 4, 4, (0,)),
        Profile(f"7g.{eight}gb", 7, 8, (0,)),
    )


_A30 = (
    Profile("1g.6gb", 1, 1, (0, 1, 2, 3)),
    Profile("1g.6gb+me", 1, 1, (0, 1, 2, 3)),
    Profile("2g.12gb", 2, 2, (0, 2)),
    Profile("2g.12gb+me", 2, 2, (0, 2)),
    Profile("4g.24gb", 4, 4, (0,)),
)
GEOMETRIES = (
    Geometry("A30", "A30", "20B7", 23, _A30),
    Geometry("A100 40GB", "A100.*40GB", "20B0 20B1 20F1", 38, _seven_slices(5, 10, 20, 40)),
    Geometry("A100 80GB", "A100.*80GB", "20B2 20B5", 76, _seven_slices(10, 20, 40, 80)),
    Geometry("H100 NVL", "H100-NVL", "2321", 86, _seven_slices(12, 24, 47, 94)),
    Geometry("H100 80GB", "H100.*80GB|H100-PCIe", "2330 2331", 76, _seven_slices(10, 20, 40, 80)),
    Geometry("H200", "H200", "2335 233B", 128, _seven_slices(18, 35, 71, 141)),
    Geometry("B200", "B200", "2901", 164, _seven_slices(23, 45, 90, 180)),
)


def geometry_of(model: str) -> Geometry | None:
    """By NVML's name for the card, or by the node label's spelling of it."""
    name = "-".join(model.split())
    return next((e for e in GEOMETRIES if re.search(rf"\b(?:{e.pattern})\b", name, re.I)), None)


def is_sliced(layouts: Iterable[Layout]) -> bool:
    return any(each is not None for each in layouts)


def spell(layout: Layout) -> str:
    """As --layout takes it."""
    if not layout:
        return "off" if layout is None else "empty"
    return ",".join(f"{count}x{name}" for name, count in Counter(layout).items())


def spell_cards(layouts: Sequence[Layout]) -> list[str]:
    """["0-1=7x1g.10gb", "2=off"]"""
    spelt = []
    for layout, run in itertools.groupby(enumerate(layouts), key=lambda each: each[1]):
        first, *rest = (index for index, _ in run)
        spelt.append(f"{f'{first}-{rest[-1]}' if rest else first}={spell(layout)}")
    return spelt
