"""Two habits of dashboards: facets with dates of their own, and $first to carry a name."""

from datetime import timedelta
from random import Random

import pytest

from tests.support.rollups.documents import START, Mess
from tests.support.rollups.pipelines import condition_on
from truetally.core.errors import UnsupportedPipeline

TOTALS = {"$group": {"_id": "$state", "n": {"$sum": 1}, "best": {"$max": "$user"}}}
BY_SKU = [{"$group": {"_id": "$sku", "name": {"$first": "$name"}, "n": {"$sum": 1}}}]


def facets(leading, lately, closed):
    return [
        {"$match": leading},
        {
            "$facet": {
                "f_all": [TOTALS],
                "f_lately": [{"$match": {"at": lately}}, TOTALS],
                "f_both": [{"$match": {"closed": closed, "qty": 2, "at": lately}}, {"$count": "n"}],
                "f_tags": [{"$match": {"at": lately}}, {"$unwind": "$tags"}, {"$count": "n"}],
            }
        },
    ]


@pytest.mark.parametrize("seed", range(2))
def test_each_facet_may_have_any_dates_of_its_own(shop, seed):
    mess = Mess(Random(seed), False, 0.05)

    def some_range():
        low, high = sorted([mess.instant(), mess.instant()])
        return mess.random.choice([{"$gte": low, "$lt": high}, {"$gt": low}, {"$lte": high}])

    shop.orders.insert_many(mess.document("orders", number) for number in range(300))
    shop.create(facets({"shop": "a"}, {"$gte": START}, {"$lt": START}))
    for number in range(24):
        if number == 12:
            shop.fold()
        mess.write(shop.database, 300)
        leading = condition_on(mess, ["shop", "at"][number % 2]) if number % 3 else {}
        shop.ask(facets(leading, some_range(), some_range()), has_twins=True)


def test_a_facets_date_on_a_field_that_was_changed_or_is_not_kept_runs_live(shop):
    def since(days, field="at", *before):
        dated = {"$match": {field: {"$gte": START + timedelta(days=days)}}}
        return [*before, {"$facet": {"f": [dated, {"$count": "n"}]}}]

    shop.orders.insert_one({"at": START, "closed": START + timedelta(days=2)})
    swap = {"$set": {"at": "$closed"}}
    shop.create(since(0), name="plain")
    shop.create(since(0, "at", swap), name="swapped")
    assert shop.ask(since(1)) == [{"f": []}]
    assert shop.ask(since(1, "at", swap), "NoRollup") == [{"f": [{"n": 1}]}]
    assert shop.ask(since(1, "closed"), "NoRollup") == [{"f": [{"n": 1}]}]


def test_a_label_is_served_only_while_its_group_agrees(shop):
    names = ["Tea", None, ["a", "b"], {"en": "Jam"}]
    shop.orders.insert_many({"sku": sku, "name": it} for sku, it in [*enumerate(names)] * 2)
    shop.orders.insert_many([{"sku": 1}, {"sku": 9}])
    shop.create(BY_SKU)
    assert len(shop.ask(BY_SKU)) == 5

    shop.orders.insert_one({"sku": 0, "name": "Green tea"})
    shop.ask_before_and_after_a_fold(BY_SKU, reason="UncountedDocuments")
    shop.orders.update_many({"sku": 0}, {"$set": {"name": "Green tea"}})
    assert {"_id": 0, "name": "Green tea", "n": 3} in shop.ask_before_and_after_a_fold(BY_SKU)


def test_first_of_values_that_differ_is_refused_without_a_sort(shop):
    shop.orders.insert_many({"sku": 1, "name": it} for it in "ab")
    with pytest.raises(UnsupportedPipeline, match=r"'name' takes \$first .* Add a \$sort"):
        shop.create(BY_SKU)
    assert shop.admin.list_rollups() == []
