"""Federated validation and recalibration of clinical risk models.

    import fedval

    validation = fedval.validate("study.toml", {"north": north, "south": south})  # DataFrames
    validation.performance

    client = fedval.Client("https://coordinator.example.org", token)
    client.runs().to_frame()

Each name is imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedval.client import Client
    from fedval.notebook import Validation, validate
    from fedval_core.errors import FedvalError

__all__ = ["Client", "FedvalError", "Validation", "validate"]

_MODULES = {
    "Client": "fedval.client",
    "FedvalError": "fedval_core.errors",
    "Validation": "fedval.notebook",
    "validate": "fedval.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedval' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
