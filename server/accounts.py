"""People's accounts and API tokens. There is no default account or password."""

import re
from typing import NamedTuple

from argon2 import PasswordHasher
from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from server import audit
from server.errors import ConflictError, NotFoundError, RefusedError, UnauthorizedError
from server.tables import Credential, User, now
from server.tokens import digest, new_token

ROLES = ("administrator", "analyst", "approver", "auditor")


class Account(NamedTuple):
    name: str
    role: str


def hash_password(password: str) -> str:
    """Slow by design, so call it outside a write transaction."""
    return PasswordHasher().hash(password)


def add_user(
    session: Session, name: str, role: str, *, actor: str, password_hash: str | None = None
) -> None:
    if not re.fullmatch(r"\w[\w.@+-]{0,79}", name):
        raise RefusedError("A user's name is up to 80 letters, digits and . @ + - _")
    if role not in ROLES:
        raise RefusedError(f"The roles are {', '.join(ROLES)}.")
    if session.scalar(select(User.id).filter_by(name=name)):
        raise ConflictError(f"There is already a user called '{name}'.")
    session.add(User(name=name, role=role, password_hash=password_hash))
    audit.record(session, actor, "user.added", f"user:{name}", role=role)


def list_users(session: Session) -> list[Account]:
    return [
        Account(*row) for row in session.execute(select(User.name, User.role).order_by(User.name))
    ]


def issue_token(session: Session, name: str, *, actor: str, label: str = "") -> str:
    user = session.scalar(select(User).filter_by(name=name))
    if user is None:
        raise NotFoundError(f"No user is called '{name}'.")
    token = new_token("token")
    session.add(Credential(user_id=user.id, kind="token", label=label, hash=digest(token)))
    audit.record(session, actor, "token.issued", f"user:{name}", label=label)
    return token


def authenticate(session: Session, token: str) -> Account:
    query = (
        select(User.name, User.role)
        .join(Credential)
        .where(Credential.hash == digest(token), Credential.kind == "token")
        .where(Credential.revoked_at.is_(None), ~User.disabled)
        .where(or_(Credential.expires_at.is_(None), Credential.expires_at > now()))
    )
    row = session.execute(query).first()
    if row is None:
        raise UnauthorizedError("This token is not valid. Get one with 'fedval users token NAME'.")
    return Account(*row)
