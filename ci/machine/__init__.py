"""The emulated machine behind ci/lab."""


class LabError(Exception):
    """A failure of the lab itself, not of the command in it."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
