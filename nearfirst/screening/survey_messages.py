"""The bodies of the Survey and Summary messages, which the center forwards without decoding.

    request  {version, target, features, categorical, cluster, paper, m}
    reply    {version, summary, row_bytes}, or {version, refusal}

Each is one msgpack map. `metalp.summarize` makes the summary, and `combine_summaries` checks it.
"""

from typing import Any, NamedTuple

import msgpack

from metalp import Settings
from protocol.errors import PeerError
from protocol.wire.codec import unpack_value

VERSION = 1
_MAX_REFUSAL_LENGTH = 300  # characters

_REQUEST_FIELD_TYPES: dict[str, Any] = {
    "target": str,
    "features": tuple | None,
    "categorical": tuple,
    "cluster": str | None,
    "paper": bool,
    "m": int,
}


class SurveyResponse(NamedTuple):
    summary: Any
    row_bytes: int  # what the node would have sent instead: its rows, as compressed Parquet


def pack_request(settings: Settings) -> bytes:
    return _pack_message({name: getattr(settings, name) for name in _REQUEST_FIELD_TYPES})


def unpack_request(body: bytes) -> Settings:
    fields = _unpack_message(body, _REQUEST_FIELD_TYPES)
    if not all(type(name) is str for name in (*(fields["features"] or ()), *fields["categorical"])):
        raise PeerError("features and categorical must name columns by text")
    return Settings(**fields)


def pack_reply(reply: SurveyResponse) -> bytes:
    return _pack_message(reply._asdict())


def pack_refusal(reason: str) -> bytes:
    return _pack_message({"refusal": reason[:_MAX_REFUSAL_LENGTH]})


def unpack_reply(body: bytes) -> SurveyResponse:
    """Raises PeerError, with the node's reason if it has refused."""
    if (refusal := _unpack_message(body, {"refusal": str | None})["refusal"]) is not None:
        raise PeerError(refusal[:_MAX_REFUSAL_LENGTH])
    reply = SurveyResponse(**_unpack_message(body, {"summary": dict, "row_bytes": int}))
    if reply.row_bytes < 0:
        raise PeerError(f"row_bytes must not be negative, got {reply.row_bytes}")
    return reply


def _pack_message(fields: dict[str, Any]) -> bytes:
    return msgpack.packb({"version": VERSION} | fields)


def _unpack_message(body: bytes, field_types: dict[str, Any]) -> dict[str, Any]:
    fields = unpack_value(body)
    if not isinstance(fields, dict) or fields.get("version") != VERSION:
        raise PeerError(f"the message is not of version {VERSION}; use one release everywhere")
    for name, field_type in field_types.items():
        if not isinstance(fields.get(name), field_type):
            raise PeerError(f"the message's {name} is missing, or of the wrong type")
    return {name: fields.get(name) for name in field_types}
