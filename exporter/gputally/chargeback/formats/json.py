"""The whole bill. Money is written with its exact decimals."""

import json
import re
from typing import Any

import msgspec

from gputally.chargeback.bill import REMAINDERS, Bill, Capacity, Figures, Price
from gputally.model.groups import group_by

VERSION = 1
_ENCODER = msgspec.json.Encoder(decimal_format="number")


def render(bill: Bill) -> str:
    terms, iso = bill.terms, bill.terms.period.iso
    document = {
        "version": VERSION,
        "period": {
            "start": iso(terms.period.start),
            "end": iso(terms.period.end),
            "timezone": terms.period.zone.key,
        },
        "source": bill.source,
        "by": bill.columns,
        "step": "day" if terms.daily else None,
        "basis": terms.basis,
        "currency": bill.currency,
        "shared_out": [kind for kind in REMAINDERS if kind in terms.share_out],
        "rows": rows(bill),
        "total": _fields(bill.total),
        **{kind: _remainder(bill, kind) for kind in REMAINDERS},
        "grand_total": _fields(bill.grand_total),
        "prices": [_price(bill, price) for price in bill.prices()],
        "coverage": _coverage(bill),
    }
    text = msgspec.json.format(_ENCODER.encode(document)).decode()
    # In ASCII, so that no name can act on a terminal.
    return re.sub("[^\n -~]+", lambda found: json.dumps(found[0])[1:-1], text) + "\n"


def rows(bill: Bill) -> list[dict[str, Any]]:
    period, daily = bill.terms.period, bill.terms.daily
    return [
        {
            **({"day": period.local(row.window[0]).date().isoformat()} if daily else {}),
            **dict(zip(bill.columns, row.group, strict=True)),
            **_fields(row.figures),
            "start": period.iso(row.window[0]),
            "end": period.iso(row.window[1]),
        }
        for row in bill.rows(daily=daily)
    ]


def _fields(figures: Figures | Capacity | Price) -> dict[str, Any]:
    return {
        name: round(float(value), 9) if isinstance(value, float | int) else value
        for name, value in figures._asdict().items()
    }


def _price(bill: Bill, price: Price) -> dict[str, Any]:
    fields = _fields(price)
    del fields["product"]
    return {**price.product._asdict(), **fields, "start": bill.terms.period.iso(price.start)}


def _remainder(bill: Bill, kind: str) -> dict[str, Any]:
    lines = [line for line in bill.apart if line.kind == kind]
    models = group_by(lines, lambda line: line.cell.product.model)
    parts = [{"model": name, **_fields(bill.capacity(models[name]))} for name in sorted(models)]
    return {**_fields(bill.remainder(kind)), "models": parts}


def _coverage(bill: Bill) -> dict[str, Any]:
    found, iso = bill.coverage, bill.terms.period.iso
    return {
        "complete": found.complete,
        "ratio": round(float(found.ratio), 6),
        "store_ratio": round(float(found.store_ratio), 6),
        "nodes": [
            {
                "node": node.node,
                "first": iso(node.first),
                "last": iso(node.last),
                "ratio": round(float(node.ratio), 6),
            }
            for node in found.nodes
        ],
        "gaps": [
            {
                "node": gap.node,
                "start": iso(gap.start),
                "end": iso(gap.end),
                "reason": gap.reason,
            }
            for gap in found.gaps
        ],
        "outages": [{"start": iso(start), "end": iso(end)} for start, end in found.outages],
        "silent_nodes": [{"node": node.node, "last": iso(node.last)} for node in found.silent],
        "notes": found.notes,
    }
