from gputally.errors import GputallyError


class ChangeError(GputallyError):
    """A change cannot be made or did not work, or a node's configuration makes no sense."""

    code = "change-refused"
