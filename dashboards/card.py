from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.panels import (
    BYTES,
    COUNT,
    RATIO,
    Figure,
    Series,
    board,
    graph,
    incident_marks,
    stat,
    table,
    variable,
)
from dashboards.promql import POD, Scope

_card = Scope('node="$node", gpu="$gpu"')
_NAME = "{{namespace}}/{{pod}}"


def build() -> Dashboard:
    return board(
        "card",
        "Card",
        "One physical card: who is on it, against each one's share, and how it fares.",
        [
            variable("node", Scope()("gpu_info"), many=False),
            variable("gpu", Scope('node="$node"')("gpu_info"), many=False, title="GPU"),
        ],
        [
            stat(
                "Memory used",
                "Of the card's memory, without the driver's reserve.",
                f"{_card.sum('gpu_memory_used_bytes')} / {_card.sum('gpu_memory_total_bytes')}",
                RATIO,
            ),
            stat("Busy", "The card's compute now.", _card.sum("gpu_compute_ratio"), RATIO),
            stat(
                "Held",
                "The share of the card that pods were given.",
                f"{_card.sum('container_allocated_ratio')} or 0 * {_card.sum('gpu_up')}",
                RATIO,
            ),
            stat("Power", "The card's draw now.", _card.sum("gpu_power_watts"), "watt"),
        ],
        *_pods(),
        [_layout()],
        *_hardware(),
    ).annotation(incident_marks(_card))


def _pods() -> list[list[object]]:
    used = _card.sum("container_memory_used_bytes", POD)
    given = _card.sum("container_memory_allocated_bytes", POD)
    held = _card.sum("container_allocated_ratio", POD)
    one = Series("its share", f"0 * {_card.sum('gpu_up')} + 1", is_bound=True)
    return [
        [
            graph(
                "Memory by pod",
                "With the host's, the MPS server's and the unexplained, this is the card's use.",
                BYTES,
                Series(_NAME, used),
                Series("({{owner}})", f"{_card.sum('gpu_other_memory_bytes', 'owner')} > 0"),
                Series("the card's", _card.sum("gpu_memory_total_bytes"), is_bound=True),
                stacked=True,
            ),
            graph(
                "Compute by pod",
                "A pod whose compute is unknown is not drawn. Under MPS, and on a shared MIG "
                "instance, the split between pods is an estimate.",
                RATIO,
                Series(_NAME, _card.busy(POD)),
                Series("the card's", _card.sum("gpu_compute_ratio"), is_bound=True),
                stacked=True,
            ),
        ],
        [
            graph(
                "Memory peaks",
                "The most seen in the 2 minutes before, so a spike between two scrapes shows. "
                "Peaks need not be simultaneous, and are not stacked.",
                BYTES,
                Series(_NAME, f"sum by ({POD}) ({_most('container_memory_peak_bytes')})"),
                Series("the card's peak", f"max({_most('gpu_memory_peak_bytes')})"),
                Series("the card's", _card.sum("gpu_memory_total_bytes"), is_bound=True),
            ),
            graph(
                "Video engines by pod",
                "Each pod's share of the encoders' and the decoders' time, where that is reported.",
                RATIO,
                Series(f"{_NAME} encoder", _card.sum("container_encoder_ratio", POD)),
                Series(f"{_NAME} decoder", _card.sum("container_decoder_ratio", POD)),
            ),
        ],
        [
            graph(
                "Memory against each pod's share",
                "Above the dashed line, a pod takes memory that its neighbours count on.",
                RATIO,
                Series(_NAME, f"{used} / ({given} > 0)"),
                one,
            ),
            graph(
                "Compute against each pod's share",
                "Above the dashed line, a pod computes for longer than its share.",
                RATIO,
                Series(_NAME, f"{_card.busy(POD)} / ({held} > 0)"),
                one,
            ),
        ],
        [
            table(
                "Pods on this card",
                "Now. A pod that uses memory and holds none is a squatter.",
                f"tenant, {POD}, mig_profile",
                *(
                    Figure(heading, _card.sum(name, f"tenant, {POD}, mig_profile"), unit)
                    for heading, name, unit in (
                        ("Memory used", "container_memory_used_bytes", BYTES),
                        ("Memory held", "container_memory_allocated_bytes", BYTES),
                        ("Held", "container_allocated_ratio", RATIO),
                    )
                ),
                Figure("Busy", _card.busy(f"tenant, {POD}, mig_profile"), RATIO),
            )
        ],
    ]


def _most(name: str) -> str:
    """Over a whole step, so that a long range skips no peak."""
    return f"max_over_time({_card(name)}[$__rate_interval])"


def _layout() -> object:
    by = "mig_profile, mig_uuid"
    return table(
        "MIG layout",
        "Every instance, free ones too. Size, held and busy are shares of the whole card.",
        by,
        Figure("Size", _card.sum("mig_size_ratio", by), RATIO),
        Figure("Held", _card.sum("mig_allocated_ratio", by), RATIO),
        Figure("Busy", _card.sum("mig_compute_ratio", by), RATIO),
        Figure("Memory used", _card.sum("mig_memory_used_bytes", by), BYTES),
        Figure("Memory", _card.sum("mig_memory_total_bytes", by), BYTES),
        empty="MIG is off",
    )


def _hardware() -> list[list[object]]:
    throttled = _card.sum("gpu_throttled", "reason")
    return [
        [
            graph(
                "Power draw",
                "The card's draw.",
                "watt",
                Series("power", _card.sum("gpu_power_watts")),
            ),
            graph(
                "Temperature",
                "The card's temperature.",
                "celsius",
                Series("temperature", _card.sum("gpu_temperature_celsius")),
            ),
        ],
        [
            graph(
                "Throttling",
                "1 while the card's clocks are held down for that reason.",
                COUNT,
                Series("{{reason}}", f"{throttled} > 0"),
                stacked=True,
            ).no_value("Not throttled"),
            graph(
                "Xid errors",
                "The count since the agent started; each step up is an error. "
                "48, 62, 64, 74, 79, 95, 119 and 120 need a reset.",
                COUNT,
                Series("Xid {{xid}}", _card.sum("gpu_xid_errors_total", "xid")),
            ).no_value("No Xid errors"),
        ],
    ]
