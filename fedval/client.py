"""A coordinator's API, from Python."""

import os
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import requests

from fedval_core.errors import FedvalError, StudyError
from fedval_core.study.documents import read_toml
from server.schemas import (
    DEADLINE_DAYS,
    INVITATION_DAYS,
    Invitation,
    RunStatus,
    RunSummary,
    SiteStatus,
    StudyStatus,
    StudySummary,
)

if TYPE_CHECKING:
    from fedval_core.results import Result

DEFAULT_URL = "http://127.0.0.1:8470"


class ApiError(FedvalError):
    """The coordinator refused a request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class UnreachableError(FedvalError):
    """The coordinator, or its database, is away. Asking again later may work."""


class Client:
    """The address and token default to FEDVAL_URL and FEDVAL_TOKEN."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.url = (url or os.environ.get("FEDVAL_URL") or DEFAULT_URL).rstrip("/")
        token = (token or os.environ.get("FEDVAL_TOKEN") or "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise FedvalError("Set FEDVAL_TOKEN. 'fedval users token NAME' makes a token.")
        _check_url(self.url)
        self._session = requests.Session()
        # Set as `auth`, or an entry in ~/.netrc would replace it.
        self._session.auth = _Bearer(token)

    def sites(self) -> list[SiteStatus]:
        return [SiteStatus(**each) for each in self._get("sites").json()]

    def invite(self, name: str, *, days: float = INVITATION_DAYS) -> Invitation:
        return Invitation(**self._post("invitations", name=name, days=days))

    def revoke(self, name: str, *, reason: str = "") -> SiteStatus:
        return SiteStatus(**self._post("revocations", name=name, reason=reason))

    def studies(self, *, limit: int = 50) -> list[StudySummary]:
        return [StudySummary(**each) for each in self._get("studies", limit=limit).json()]

    def study(self, study_id: str) -> StudyStatus:
        return StudyStatus(**self._get("studies", study_id).json())

    def create_study(self, path: Path | str, sites: Sequence[str]) -> StudyStatus:
        """Offer a study file to sites. Model files that it names go with it."""
        from fedval.files import read_text as read_text

        path = Path(path)
        text = read_text(path)
        try:
            files = {name: read_text(path.parent / name) for name in _model_files(text)}
            return StudyStatus(**self._post("studies", text=text, files=files, sites=list(sites)))
        except (StudyError, ApiError) as error:
            if getattr(error, "status", 422) != 422:
                raise
            raise StudyError(f"{path}: {error}") from None

    def runs(
        self, *, study: str | None = None, state: str | None = None, limit: int = 50
    ) -> list[RunSummary]:
        found = self._get("runs", study=study, state=state, limit=limit)
        return [RunSummary(**each) for each in found.json()]

    def submit(self, study_id: str, *, days: float = DEADLINE_DAYS) -> RunStatus:
        return RunStatus(**self._post("runs", study=study_id, days=days))

    def run(self, run_id: str, *, wait: float = 0) -> RunStatus:
        """The run's status: as soon as it is over, or after `wait` seconds (25 at most)."""
        return RunStatus(**self._get("runs", run_id, wait=wait).json())

    def cancel(self, run_id: str, *, reason: str = "") -> RunStatus:
        return RunStatus(**self._post("runs", run_id, "cancel", reason=reason))

    def result(self, run_id: str) -> "Result":
        from fedval_core.results import Result

        return Result.model_validate_json(self._get("runs", run_id, "result").content)

    def _get(self, *path: str, **query: Any) -> requests.Response:
        return self._request("GET", path, params=query)

    def _post(self, *path: str, **body: Any) -> Any:
        return self._request("POST", path, json=body).json()

    def _request(self, method: str, path: Sequence[str], **options: Any) -> requests.Response:
        url = "/".join([self.url, "api", *(quote(part, safe="") for part in path)])
        try:
            response = self._session.request(
                method, url, timeout=(10, 90), allow_redirects=False, **options
            )
        except requests.exceptions.SSLError:
            raise FedvalError(
                f"The certificate of {self.url} is not trusted here. "
                "Set REQUESTS_CA_BUNDLE to the file of the authority that signed it."
            ) from None
        except requests.RequestException:
            raise UnreachableError(
                f"No coordinator answers at {self.url}. Start it, or set FEDVAL_URL."
            ) from None
        is_json = response.headers.get("Content-Type") == "application/json"
        if response.status_code in (200, 201) and is_json:
            return response
        message = (
            f"{self.url} answered with HTTP {response.status_code}, not as a coordinator does."
        )
        if is_json:
            message = response.json().get("error", message)
        if response.status_code in (502, 503, 504):
            raise UnreachableError(message)
        raise ApiError(message, response.status_code)


class _Bearer(requests.auth.AuthBase):
    def __init__(self, token: str) -> None:
        self._token = token

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        if parts.scheme == "https" or (
            parts.scheme == "http" and (host == "localhost" or ip_address(host).is_loopback)
        ):
            return
    except ValueError:
        pass
    raise FedvalError(f"'{url}' must start with https://. Plain http is for this machine only.")


def _model_files(text: str) -> list[str]:
    models = read_toml(text).get("models")
    entries = models.values() if isinstance(models, dict) else ()
    names = (entry.get("file") for entry in entries if isinstance(entry, dict))
    return [name for name in names if isinstance(name, str)]
