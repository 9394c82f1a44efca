"""The ways in which Python code can give a study."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import tomli_w

from fedval import files
from fedval_core.errors import StudyError

# A study file's path, its text, or its keys as a dictionary.
StudySource: TypeAlias = str | Path | Mapping[str, Any]


def study_text(study: StudySource) -> tuple[str, Path | None]:
    """A study's text, and its path if it has one."""
    if isinstance(study, Mapping):
        try:
            return tomli_w.dumps(_plain(study)), None
        except TypeError as error:
            raise StudyError(f"A study holds text, numbers, lists and tables. {error}.") from None
    if isinstance(study, str) and "\n" in study:
        return study, None
    return files.read_text(Path(study)), Path(study)


def _plain(value: Any) -> Any:
    """TOML's keys are text, so risk = {0: 0.02} needs turning; as do NumPy's numbers."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
