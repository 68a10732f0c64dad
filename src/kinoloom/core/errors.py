"""Errors that are the user's to fix. Anything else that escapes is a bug, and keeps its traceback."""


class KinoloomError(Exception):
    """The base of errors that the user can fix. The message names the item, the fault and the remedy."""

    exit_code = 1


class InputError(KinoloomError):
    """A recipe, argument or file cannot be used as it is."""

    exit_code = 2


class UnusableError(InputError):
    """One clip cannot be used. A scan lists it and goes on.

    `kind` is a few words, such as "unreadable", that clips with the same fault share.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def passing(self) -> bool:
        """Whether the fault is the disk's or the network's, so that the same file may be read another time."""
        return isinstance(self.__cause__, OSError) and bool(self.__cause__.strerror) and self.kind != "missing"


class ExhaustedError(KinoloomError):
    """The GPU or the host ran out of memory."""


class OutageError(KinoloomError):
    """Storage did not answer. The data may be fine, so nothing is rejected or replaced for it."""
