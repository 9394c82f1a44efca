"""Refusals by the coordinator, each with its HTTP status."""

from fedval_core.errors import FedvalError


class RefusedError(FedvalError):
    status = 422


class UnauthorizedError(RefusedError):
    status = 401


class ForbiddenError(RefusedError):
    status = 403


class NotFoundError(RefusedError):
    status = 404


class ConflictError(RefusedError):
    """The request is well formed, but the state of things does not allow it."""

    status = 409


class TooLargeError(RefusedError):
    status = 413


class ProtocolMismatchError(RefusedError):
    status = 426


class UnavailableError(RefusedError):
    """The database is away. The same request may be sent again."""

    status = 503


class DiskFullError(UnavailableError):
    status = 507
