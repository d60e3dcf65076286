"""A ticket names one end of a handoff. It travels through clients, so it is signed, and followed only if it checks."""

import base64
import hashlib
import hmac
from array import array
from typing import Literal, NamedTuple

import msgspec

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.net.keys import Key, Keyring, Scope
from ekiden_transport.protocol.messages import Submit

Kind = Literal["reservation", "lease"]

FIELD_OF_KIND: dict[Kind, str] = {"reservation": "kv_addr_info", "lease": "kv_transfer_params"}
_MAX_CHARS = 4096


class Ticket(msgspec.Struct, frozen=True):
    kind: Kind
    id: str
    begin: int
    end: int
    prefix_digest: bytes
    fingerprint: dict[str, str]
    addresses: dict[Scope, str]


class Peer(NamedTuple):
    """Another engine: by its address if this one called it, else by the identity under which it called."""

    scope: Scope
    address: str = ""
    identity: bytes = b""


def prefix_digest(request: Submit, end: int) -> bytes:
    """Covers all of a request that shapes, or limits the sharing of, the KV before `end`."""
    salt = f"{request.cache_salt or ''}/{len(request.images)}/".encode() + b"".join(
        each.digest for each in request.images
    )
    return hashlib.sha256(salt + array("i", request.token_ids[:end]).tobytes()).digest()


def sign_ticket(ticket: Ticket, keys: Keyring) -> str:
    body = base64.urlsafe_b64encode(msgspec.msgpack.encode(ticket))
    return b".".join([body, *(_signature(keys[scope], body) for scope in ticket.addresses)]).decode()


def open_ticket(text: str, kind: Kind, keys: Keyring) -> tuple[Ticket, Peer]:
    """Return the ticket and the way to its engine. Nothing in it is parsed before a signature has matched."""
    field = FIELD_OF_KIND[kind]
    body, *signatures = text[:_MAX_CHARS].encode("ascii", "replace").split(b".", 2)
    for scope, key in keys.items():
        if any(hmac.compare_digest(each, _signature(key, body)) for each in signatures):
            try:
                ticket = msgspec.msgpack.decode(base64.urlsafe_b64decode(body), type=Ticket)
            except ValueError:
                raise InvalidRequestError(f"{field} comes from another version of Ekiden", field) from None
            if ticket.kind != kind:
                raise InvalidRequestError(f"{field} holds a ticket meant for {FIELD_OF_KIND[ticket.kind]}", field)
            return ticket, Peer(scope, ticket.addresses[scope])
    raise InvalidRequestError(
        f"{field} was not issued by an engine that this one trusts; between hosts, give both the same --cluster-key",
        field,
    )


def check_ticket(ticket: Ticket, request: Submit, fingerprint: dict[str, str]) -> None:
    field = FIELD_OF_KIND[ticket.kind]
    if difference := describe_difference(fingerprint, ticket.fingerprint):
        raise InvalidRequestError(f"{field} comes from an engine that this one cannot pair with: {difference}", field)
    if ticket.end >= len(request.token_ids) or ticket.prefix_digest != prefix_digest(request, ticket.end):
        raise InvalidRequestError(f"{field} was issued for another prompt or cache_salt", field)


def describe_difference(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Empty if two fingerprints are the same."""
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return "; ".join(f"they differ in {name} ({ours.get(name)} and {theirs.get(name)})" for name in names)


def _signature(key: Key, body: bytes) -> bytes:
    return key.sign(body).hex().encode()
