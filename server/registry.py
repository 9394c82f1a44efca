"""The model registry. Every updated model of a run is a version, which never changes."""

import re

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from fedval_core.errors import StudyError
from server import audit
from server.tables import ModelVersion, Proposal, Run, StudyVersion
from server.tokens import digest


def reference(version: ModelVersion) -> str:
    return f"{version.name}@{version.number}"


def add_version(
    session: Session, run: Run, *, model: str, method: str, term: str, chosen: bool, text: str
) -> None:
    """Store a candidate. It joins its parent's family if the parent is a version itself."""
    parent = session.scalar(
        select(ModelVersion)
        .join(StudyVersion)
        .where(StudyVersion.study_id == run.study_id, StudyVersion.model == model)
    )
    name = parent.name if parent else model
    latest = session.scalar(select(func.max(ModelVersion.number)).filter_by(name=name))
    version = ModelVersion(
        name=name,
        number=(latest or 0) + 1,
        run_id=run.id,
        model=model,
        parent_id=parent.id if parent else None,
        method=method,
        term=term,
        chosen=chosen,
        text=text,
    )
    session.add(version)
    audit.record(
        session, audit.COORDINATOR, "version.created", reference(version),
        run=run.id, model=model, method=method, term=term, digest=digest(text),
    )  # fmt: skip


def for_study(session: Session, named: str) -> ModelVersion:
    """The adopted version that a study names, as in version = "curb65@2"."""
    parts = re.fullmatch(r"([^\x00]+)@([0-9]{1,9})", named)
    query = parts and select(ModelVersion).filter_by(name=parts[1], number=int(parts[2]))
    version = session.scalar(query) if query is not None else None
    if version is None:
        raise StudyError(f"'{named}' is not in the registry. A version is written as NAME@NUMBER.")
    if not session.scalar(select(Proposal.id).filter_by(version_id=version.id, state="adopted")):
        raise StudyError(f"'{named}' is not adopted. Propose it, and have an approver adopt it.")
    return version
