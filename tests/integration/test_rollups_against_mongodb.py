"""Random rollups under concurrent writes. `python -m tests.soak.rollups` runs many more."""

import pytest

from tests.support.rollups.trial import run_round


# Nearly tidy; with 1 beside 1.0; under a collation; very messy.
@pytest.mark.parametrize(
    ("seed", "has_projector"), [(207, True), (217, True), (215, False), (223, False)]
)
def test_every_answer_is_mongodbs_own(server_uri, seed, has_projector):
    counts = run_round(server_uri, seed, rollups=4, answers=120, has_projector=has_projector)
    assert counts["Materialized"] >= 60 and counts["writes"]
    assert not any(
        counts[it] for it in ("NoRollup", "UnsupportedPipeline", "Stale", "started over")
    )
