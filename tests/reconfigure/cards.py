"""Where each profile can lie, drawn over the card's memory slices."""

import functools

_SEVEN = (
    "x....... .x...... ..x..... ...x.... ....x... .....x.. ......x.",
    "xx...... ..xx.... ....xx.. ......xx",
    "xx...... ..xx.... ....xx..",
    "xxxx.... ....xxxx",
    "xxxx....",
    "xxxxxxxx",
)
_FOUR = "x... .x.. ..x. ...x", "xx.. ..xx", "xxxx"
_NAMES = {
    "NVIDIA A30": "1g.6gb 2g.12gb 4g.24gb",
    "NVIDIA A100-PCIE-40GB": "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
    "NVIDIA A100-SXM4-80GB": "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
    "NVIDIA H100 80GB HBM3": "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
    "NVIDIA H100 NVL": "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb",
    "NVIDIA H200": "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
    "NVIDIA B200": "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb",
}
PROFILES = {
    model: dict(zip(names.split(), _FOUR if model.endswith("A30") else _SEVEN, strict=True))
    for model, names in _NAMES.items()
}


def slices(profile):
    return int(profile.partition("g")[0])


@functools.cache
def _all_layouts(model):
    found = {((), frozenset())}
    for _ in range(7):
        found |= {
            (tuple(sorted((*layout, name))), taken | place)
            for layout, taken in found
            for name, drawings in PROFILES[model].items()
            for drawing in drawings.split()
            if not taken & (place := {at for at, mark in enumerate(drawing) if mark == "x"})
        }
    most = max(map(slices, PROFILES[model]))
    return {layout for layout, _ in found if sum(map(slices, layout)) <= most}


def fits(model, layout):
    return tuple(sorted(layout)) in _all_layouts(model)
