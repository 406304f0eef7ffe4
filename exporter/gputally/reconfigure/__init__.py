"""Plan, apply and verify a node's GPU sharing, by driving NVIDIA's and HAMi's own components."""


class ControlError(Exception):
    """Something cannot be done, or did not work. The message names the cause and the fix."""
