"""Why a site's data cannot be used."""

from fedval_core.errors import FedvalError


class DataError(FedvalError):
    """The message is for the site's analyst, and may quote the file.

    Only `code`, a key of `messages.FAILURES`, and `variable`, a name from the study, may leave.
    """

    def __init__(
        self, message: str, code: str = "data_unreadable", variable: str | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.variable = variable
