"""Who is told that a tenant's settings cannot be read, under rules of one's own."""

import pytest

from truetally.core import Catalogue, Count, Family, Settings, Tenant
from truetally.core.access import Principal
from truetally.core.errors import InvalidSettings, StatisticsUnavailable
from truetally.projector import Admin
from truetally.reader import Reader


def classify(ticket):
    yield Count(("all",))


def parse(team):
    return {"people": list(team["people"]) if "people" in team else None}


def open_unless_listed(access):
    return (
        access.settings["people"] is None or access.principal.subject in access.settings["people"]
    )


def query(database, caller, **options):
    views = {"team": lambda context: {"all": context.row()[("all",)]}}
    family = Family("tickets", footprint=["team"], classify=classify, views=views)
    catalogue = Catalogue(
        "desk",
        collection="tickets",
        tenant=Tenant("team"),
        families=[family],
        settings=Settings("teams", parse),
        **options,
    )
    Admin(database, catalogue).init()
    database.teams.replace_one({"_id": "t"}, {"people": 5}, upsert=True)
    with Reader(database, catalogue) as reader:
        reader.query("t", caller=caller)


def test_a_rule_that_reads_only_the_token_tells_its_admins(database):
    with pytest.raises(InvalidSettings, match="not iterable"):
        query(database, Principal("ann", {"tenant": "t", "admin": True}))
    with pytest.raises(StatisticsUnavailable):
        query(database, Principal("bob", {"tenant": "other", "admin": True}))


def test_nobody_is_told_where_the_faulty_field_is_what_keeps_people_out(database):
    with pytest.raises(StatisticsUnavailable):
        query(database, "stranger", authorize=open_unless_listed)
