"""The earlier name of gputally.metrics.catalogue, which released docs give."""

from gputally.metrics.catalogue import *  # noqa: F403
