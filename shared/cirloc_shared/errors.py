"""The one exception that cirloc raises on purpose."""


class CirlocError(Exception):
    """Something that the user can put right. The message names the cause and what to do."""
