"""When each container last used any engine of its device."""

from gputally.ledger.state import Line
from gputally.model.snapshot import CardUsage, ContainerUsage

# A restart of the agent or of the driver is over sooner. After a longer gap, watching begins anew.
MAX_UNWATCHED_SECONDS = 300


def last_active(line: Line, card: CardUsage, row: ContainerUsage, now: float) -> float | None:
    """Take in a sample's row. Returns None while its activity cannot be known."""
    if row.compute_ratio is None:
        return None
    busy = bool(row.compute_ratio or row.encoder_ratio or row.decoder_ratio)
    if busy or line.watched_until is None or now - line.watched_until > MAX_UNWATCHED_SECONDS:
        line.last_active_at = now
    line.watched_until = now
    # It may have been this one that worked, so it is idle at most since now.
    return None if busy and _shares_an_estimate(card, row) else line.last_active_at


def _shares_an_estimate(card: CardUsage, row: ContainerUsage) -> bool:
    if row.compute_source != "estimate":
        return False
    # The compute instances of one GPU instance, named like 1c.3g.40gb, have one figure.
    shared = row.mig_profile.partition(".")[0].endswith("c")
    users = sum(
        bool(other.processes)
        for other in card.containers
        if shared or other.mig_uuid == row.mig_uuid
    )
    return users > 1 or any(
        other.owner != "mps-server" and other.processes for other in card.others
    )
