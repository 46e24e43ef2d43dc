"""Which rollups a token reads, and which values of their bound fields."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from bson import Binary, ObjectId
from bson.errors import InvalidId

from truetally.core.access import Principal
from truetally.mongo.queries import Document
from truetally.rollup import Definition
from truetally.rollup.conditions import Kind, joined, tests_in

ROLLUPS_CLAIM = "rollups"


def is_listed(name: str, principal: Principal) -> bool:
    return name in _as_list(principal.claims.get(ROLLUPS_CLAIM))


def bound_conditions(
    definition: Definition, claims: Mapping[str, str], principal: Principal
) -> list[Document] | None:
    """What keeps the token to its own documents, or None if it lacks a claim.

    `claims` names the claim of each bound field. A claim is one value or a list of them.
    """
    conditions = []
    for field, claim in claims.items():
        kinds = _types_in_example(definition, field)
        claimed = _as_list(principal.claims.get(claim))
        values = [value for it in claimed for value in _readings(it, kinds)]
        if not values:
            return None
        conditions.append({field: {"$in": values}})
    return conditions


def _as_list(claim: object) -> list[Any]:
    return claim if isinstance(claim, list) else [claim]


def _types_in_example(definition: Definition, field: str) -> set[type]:
    tests = tests_in(joined(definition.shape.conditions))
    operands = [it.operand for it in tests if it.path == field and it.kind is Kind.EQUALITY]
    values = [value for operand in operands for value in _as_list(operand)]
    return {int if isinstance(it, int) and not isinstance(it, bool) else type(it) for it in values}


def _readings(claim: object, kinds: set[type]) -> list[Any]:
    """The stored values that a claim names. JSON has no ObjectId or UUID, so text stands for them.

    7 and "7" may be two tenants, so one is read as the other only where the example holds that.
    """
    if type(claim) is int:
        if kinds == {str}:
            return [str(claim)]
        return [claim] if -(2**63) <= claim < 2**63 else []
    if type(claim) is not str or not claim or not _is_unicode(claim):
        return []
    if kinds == {int}:
        with suppress(ValueError):
            return _readings(int(claim), kinds) if str(int(claim)) == claim else []
    readings: list[Any] = [claim]
    with suppress(InvalidId):
        readings.append(ObjectId(claim))
    with suppress(ValueError):
        if str(uuid := UUID(claim)) == claim.lower():
            readings.append(Binary.from_uuid(uuid))
    return readings


def _is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text
