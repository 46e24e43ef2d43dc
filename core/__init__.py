"""What a catalogue's author imports. Nothing here does I/O."""

from truetally.core.access import SYSTEM, Access, Principal
from truetally.core.catalogue import Catalogue, Settings
from truetally.core.command import Command, Current, Decision
from truetally.core.errors import TruetallyError
from truetally.core.family import Context, Count, Family, Unclassified, View
from truetally.core.selection import Selection, scope_of
from truetally.core.tenant import Tenant

__all__ = [
    "SYSTEM",
    "Access",
    "Catalogue",
    "Command",
    "Context",
    "Count",
    "Current",
    "Decision",
    "Family",
    "Principal",
    "Selection",
    "Settings",
    "Tenant",
    "TruetallyError",
    "Unclassified",
    "View",
    "scope_of",
]
