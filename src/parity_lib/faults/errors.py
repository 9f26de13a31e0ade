"""Why a fault cannot be planted."""


class NotApplicableError(Exception):
    """The model lacks the part that a fault changes."""
