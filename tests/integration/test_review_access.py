"""Permissions that go beyond a member's role."""

import orjson
import pytest

from tests.support.world import SCREENING, eventually
from truetally.core import Principal
from truetally.core.errors import InvalidCommand, StatisticsUnavailable
from truetally.review.commands import change_member, set_visibility


def test_exports_have_a_permission_of_their_own(enabled):
    def export(caller, **options):
        return enabled.reader.export("p1", caller=caller, format="json", **options)

    enabled.hook.apply(change_member("p1", "m3", name="A peer"))
    enabled.cli_json("checkpoint", "p1")
    with pytest.raises(StatisticsUnavailable):
        export("u2")
    enabled.hook.apply(set_visibility("p1", export="members"))
    scopes = enabled.reader.describe("p1", caller="u2")
    assert (scopes["may_export"], scopes["is_admin"]) == (True, False)
    blocks = orjson.loads(export("u2"))["blocks"]
    assert [{"metric": it["metric"], "scope": it["scope"]} for it in blocks] == scopes["selections"]
    for history in (False, True):
        assert b"A peer" in export("u1", history=history)
        own = export("u2", history=history)
        assert b"membership:m2" in own and b"A peer" not in own and b":m3" not in own
    for refused in (
        lambda: export("stranger"),
        lambda: enabled.reader.request_job("p1", "audit", caller="u2"),
    ):
        with pytest.raises(StatisticsUnavailable):
            refused()
    with pytest.raises(InvalidCommand, match="whole project"):
        set_visibility("p1", "s1", export="members")


def test_a_platform_administrator_audits_without_being_a_member_and_reads_no_block(enabled):
    reader, staff = enabled.reader, Principal("staff", {"platform_admin": True})
    audit = reader.request_job("p1", "audit", caller=staff)["id"]
    with enabled.projector():
        eventually(lambda: reader.job("p1", audit, caller=staff)["state"] == "done")
    rebuild = reader.request_job("p1", "rebuild", caller="u1")["id"]
    assert reader.describe("p1", caller=staff)["selections"] == []
    for refused in (
        lambda: reader.query("p1", [SCREENING], caller=staff),
        lambda: reader.export("p1", caller=staff),
        lambda: reader.request_job("p1", "rebuild", caller=staff),
        lambda: reader.job("p1", rebuild, caller=staff),
        lambda: reader.job("p1", audit, caller="u2"),
        lambda: reader.request_job("p1", "audit", caller=Principal("x", {"platform_admin": "no"})),
        lambda: reader.request_job("p1", "audit", caller=Principal("x", {"admin": True})),
    ):
        with pytest.raises(StatisticsUnavailable):
            refused()
