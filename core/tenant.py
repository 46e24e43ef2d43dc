"""The id that documents are counted under, and its one spelling as text."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal
from uuid import UUID

from bson import Binary, ObjectId, binary
from bson.errors import InvalidId

from truetally.core.errors import InvalidCatalogue, StatisticsUnavailable
from truetally.core.footprint import split_path
from truetally.core.keys import spell
from truetally.core.numbers import plain_number

TenantId = str | int | ObjectId | UUID | Binary
# The one tenant of a catalogue that declares none.
EVERYTHING = "all"
MAX_TENANT_LENGTH = 1024
# How the codec shows such bytes. No query could match the text that results.
_INVALID_UTF_8 = re.compile(r"\\x[89a-f][0-9a-f]")


UuidRepresentation = Literal["standard", "csharpLegacy", "javaLegacy", "pythonLegacy"]
_REPRESENTATIONS = {
    "standard": binary.STANDARD,
    "csharpLegacy": binary.CSHARP_LEGACY,
    "javaLegacy": binary.JAVA_LEGACY,
    "pythonLegacy": binary.PYTHON_LEGACY,
}


@dataclass(frozen=True)
class Tenant:
    """The field that says whose a document is.

    A UUID is stored as binary subtype 4, or as subtype 3 in one of three byte orders that the
    bytes do not reveal. `uuid_representation` names it as the writers' connection string would.

    `noun` is what messages call a tenant. A document whose field holds an object with the key
    `holding_key` was set aside on purpose, and is not reported as belonging to nobody.
    """

    path: str
    type: type = str
    _: KW_ONLY
    uuid_representation: UuidRepresentation = "standard"
    noun: str = "tenant"
    holding_key: str | None = None

    def __post_init__(self) -> None:
        split_path(self.path)
        if self.type not in (str, int, ObjectId, UUID):
            raise InvalidCatalogue("A tenant's type is one of str, int, ObjectId and UUID.")
        if self.uuid_representation not in _REPRESENTATIONS:
            raise InvalidCatalogue(
                f"`uuid_representation` is one of {', '.join(_REPRESENTATIONS)}."
            )
        if self.uuid_representation != "standard" and self.type is not UUID:
            raise InvalidCatalogue("`uuid_representation` needs a tenant whose type is UUID.")

    @property
    def declaration(self) -> tuple[str, ...]:
        """All that decides which tenant a document has."""
        return self.path, self.type.__name__, self.uuid_representation

    @property
    def expression(self) -> Any:
        """The aggregation expression for the value that `of` takes."""
        return f"${self.path}"

    def selector(self, text: str) -> dict[str, Any]:
        """The filter for a tenant's documents. It also finds arrays that hold the id."""
        return {self.path: self.value(text)}

    def of(self, value: object) -> str | None:
        """The tenant that a stored value names. A value of another type names none."""
        if self.type is str:
            if type(value) is not str or len(value) > MAX_TENANT_LENGTH:
                return None
            return None if "\\" in value and _INVALID_UTF_8.search(value) else value
        if self.type is int:
            number = plain_number(value)
            return str(number) if type(number) is int and -(2**63) <= number < 2**63 else None
        if self.type is ObjectId:
            return str(value) if isinstance(value, ObjectId) else None
        if not isinstance(value, Binary) or len(value) != 16:
            return None
        try:
            return str(value.as_uuid(_REPRESENTATIONS[self.uuid_representation]))
        except ValueError:  # of another subtype
            return None

    def value(self, text: str) -> Any:
        """The stored value for a spelling."""
        try:
            text.encode()
            if self.type is UUID:
                value = Binary.from_uuid(UUID(text), _REPRESENTATIONS[self.uuid_representation])
            else:
                value = self.type(text)
        except ValueError, InvalidId:
            raise StatisticsUnavailable() from None
        if self.of(value) != text:
            raise StatisticsUnavailable()
        return value

    def text(self, tenant: TenantId | None) -> str:
        """The checked spelling of an id that a caller gave."""
        if self.type is str and type(tenant) is str and tenant.isascii() and self.of(tenant):
            return tenant
        if not isinstance(tenant, TenantId):
            raise StatisticsUnavailable()
        text = self.of(tenant) or spell(tenant)
        self.value(text)
        return text


@dataclass(frozen=True)
class NoTenant(Tenant):
    """Every document counts under one id. Its path is the one field that they all have."""

    path: str = "_id"

    @property
    def declaration(self) -> tuple[str, ...]:
        return ()

    @property
    def expression(self) -> Any:
        return {"$literal": EVERYTHING}

    def selector(self, text: str) -> dict[str, Any]:
        return {}

    def of(self, value: object) -> str:
        return EVERYTHING

    def value(self, text: str) -> str:
        return self.text(text)

    def text(self, tenant: TenantId | None) -> str:
        if tenant not in (None, EVERYTHING):
            raise StatisticsUnavailable(
                f"This catalogue has no tenants. Ask for {EVERYTHING!r} in place of an id."
            )
        return EVERYTHING
