"""The id that documents are counted under, and its one spelling as text."""

import re
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from bson import Binary, ObjectId
from bson.binary import UUID_SUBTYPE
from bson.errors import InvalidId

from truetally.core.errors import InvalidCatalogue, StatisticsUnavailable
from truetally.core.footprint import plain_number, split_path
from truetally.core.keys import spell

TenantId = str | int | ObjectId | UUID | Binary
MAX_TENANT_LENGTH = 1024
# How the codec shows such bytes. No query could match the text that results.
_INVALID_UTF_8 = re.compile(r"\\x[89a-f][0-9a-f]")


@dataclass(frozen=True)
class Tenant:
    path: str
    type: type = str

    def __post_init__(self) -> None:
        split_path(self.path)
        if self.type not in (str, int, ObjectId, UUID):
            raise InvalidCatalogue("A tenant's type is one of str, int, ObjectId and UUID.")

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
        is_uuid = isinstance(value, Binary) and value.subtype == UUID_SUBTYPE and len(value) == 16
        return spell(value) if is_uuid else None

    def value(self, text: str) -> Any:
        """The stored value for a spelling."""
        try:
            text.encode()
            value = Binary.from_uuid(UUID(text)) if self.type is UUID else self.type(text)
        except (ValueError, InvalidId):
            raise StatisticsUnavailable() from None
        if self.of(value) != text:
            raise StatisticsUnavailable()
        return value

    def text(self, tenant: TenantId) -> str:
        """The checked spelling of an id that a caller gave."""
        if self.type is str and type(tenant) is str and tenant.isascii() and self.of(tenant):
            return tenant
        if not isinstance(tenant, TenantId):
            raise StatisticsUnavailable()
        text = spell(tenant)
        self.value(text)
        return text
