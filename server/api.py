"""The JSON API for people and their scripts. Every request needs a user's token."""

from collections.abc import Sequence
from typing import Annotated

from flask import Blueprint, Response, g, request
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from fedval_core.protocol.messages import MAX_WAIT_SECONDS, Identifier
from server import accounts, runs, schemas, sites, studies
from server.errors import ForbiddenError
from server.http import bearer_token, body, database, invalid, json_response, large_json
from server.states import State

blueprint = Blueprint("api", __name__, url_prefix="/api")


class Query(schemas.Request):
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    offset: Annotated[int, Field(ge=0, le=10**9)] = 0
    study: Identifier | None = None
    state: State | None = None
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = 0


@blueprint.before_request
def authenticate() -> None:
    token = bearer_token()
    with database().read() as session:
        g.account = accounts.authenticate(session, token)


@blueprint.get("/sites")
def list_sites() -> Response:
    with database().read() as session:
        return _json(sites.list_sites(session))


@blueprint.post("/invitations")
def invite_site() -> Response:
    actor, new = _actor("administrator"), body(schemas.NewInvitation)
    with database().write() as session:
        return _json(sites.invite(session, new.name, actor=actor, days=new.days))


@blueprint.post("/revocations")
def revoke_site() -> Response:
    actor, revocation = _actor("administrator"), body(schemas.Revocation)
    with database().write() as session:
        return _json(sites.revoke(session, revocation.name, actor=actor, reason=revocation.reason))


@blueprint.get("/studies")
def list_studies() -> Response:
    query = _query()
    with database().read() as session:
        return _json(studies.list_studies(session, limit=query.limit, offset=query.offset))


@blueprint.post("/studies")
def create_study() -> Response:
    actor, new = _actor("administrator", "analyst"), body(schemas.NewStudy)
    with database().read() as session:
        study, versions = studies.read(session, new.text, new.files)
    with database().write() as session:
        study_id = studies.create(session, study, new.sites, actor=actor, versions=versions)
        return _json(studies.status(session, study_id))


@blueprint.get("/studies/<study_id>")
def show_study(study_id: str) -> Response:
    with database().read() as session:
        return _json(studies.status(session, study_id))


@blueprint.get("/runs")
def list_runs() -> Response:
    with database().read() as session:
        return _json(runs.list_runs(session, **_query().model_dump(exclude={"wait"})))


@blueprint.post("/runs")
def submit_run() -> Response:
    actor, new = _actor("administrator", "analyst"), body(schemas.NewRun)
    with database().write() as session:
        run_id = runs.submit(session, new.study, actor=actor, days=new.days)
        return _json(runs.status(session, run_id))


@blueprint.get("/runs/<run_id>")
def show_run(run_id: str) -> Response:
    return _json(runs.wait(database(), run_id, _query().wait))


@blueprint.post("/runs/<run_id>/cancel")
def cancel_run(run_id: str) -> Response:
    actor, cancellation = _actor("administrator", "analyst"), body(schemas.Cancellation)
    with database().write() as session:
        runs.cancel(session, run_id, actor=actor, reason=cancellation.reason)
        return _json(runs.status(session, run_id))


@blueprint.get("/runs/<run_id>/result")
def show_result(run_id: str) -> Response:
    with database().read() as session:
        text = runs.result_text(session, run_id)
    return large_json(text)


def _actor(*roles: str) -> str:
    if g.account.role not in roles:
        raise ForbiddenError(f"This needs the role of {' or '.join(roles)}.")
    return g.account.name


def _query() -> Query:
    try:
        return Query.model_validate(request.args.to_dict())
    except ValidationError as error:
        raise invalid(error) from None


def _json(content: BaseModel | Sequence[BaseModel]) -> Response:
    return json_response(to_json(content))
