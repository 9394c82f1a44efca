"""What the coordinator's services take and return. The API sends these as JSON."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedval_core.protocol.messages import MAX_SITES, Identifier, SiteName, Text

INVITATION_DAYS = 7
DEADLINE_DAYS = 30


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


class Request(Schema):
    model_config = ConfigDict(extra="forbid")


class NewInvitation(Request):
    name: SiteName
    days: Annotated[float, Field(gt=0, le=90)] = INVITATION_DAYS


class Revocation(Request):
    name: SiteName
    reason: Text = ""


class NewStudy(Request):
    text: str
    sites: Annotated[list[SiteName], Field(min_length=1, max_length=MAX_SITES)]
    # The text of each model file that the study names by `file`.
    files: Annotated[dict[str, str], Field(max_length=100)] = {}


class NewRun(Request):
    study: Identifier
    days: Annotated[float, Field(gt=0, le=365)] = DEADLINE_DAYS


class Cancellation(Request):
    reason: Text = ""


class Invitation(Schema):
    site: str
    token: str = Field(repr=False)
    expires_at: datetime


class SiteStatus(Schema):
    name: str
    state: Literal["invited", "enrolled", "revoked"]
    online: bool
    last_seen_at: datetime | None
    fingerprint: str | None
    invitation_expires_at: datetime | None


class MemberStatus(Schema):
    site: str
    fingerprint: str
    decision: Literal["offered", "reviewing", "approved", "declined", "withdrawn"]
    reason: str
    standing_rule: bool
    decided_at: datetime | None
    online: bool
    last_seen_at: datetime | None


class StudySummary(Schema):
    id: str
    title: str
    synthetic: bool
    rehearsal: bool
    created_by: str
    created_at: datetime
    sites: int
    approved: int


class StudyStatus(StudySummary):
    text: str
    digest: str
    members: list[MemberStatus]
    obstacle: str  # why it cannot be run; blank if it can


class RunSummary(Schema):
    id: str
    study: str
    title: str
    synthetic: bool
    rehearsal: bool
    state: Literal["approving", "joining", "collecting", "pooling", "done", "failed", "cancelled"]
    over: bool
    reason: str
    round: int
    submitted_by: str
    submitted_at: datetime
    changed_at: datetime
    deadline: datetime


class ParticipantStatus(MemberStatus):
    awaited: bool


class RunStatus(RunSummary):
    waiting_for: str  # in plain words; blank once the run is over
    sites: list[ParticipantStatus]
