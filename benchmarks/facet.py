"""The hand-written live `$facet`: one indexed scan that projects small numbers, then groups.

It is spared what the product must also do: permissions, repeated votes and malformed studies.
"""

from collections import Counter
from typing import TYPE_CHECKING, Any

from pymongo.database import Database

if TYPE_CHECKING:
    from truetally.reader import Bundle

Document = dict[str, Any]
Figures = dict[tuple[str, ...], int]


def _count(array: str, *conditions: Any) -> Document:
    entries = {"$ifNull": [array, []]}
    return {"$size": {"$filter": {"input": entries, "cond": {"$and": list(conditions)}}}}


def _group(key: Any) -> Document:
    return {"$group": {"_id": key, "n": {"$sum": 1}}}


def _overview_stages(project: Document) -> tuple[Document, Document]:
    fields: Document = {
        "_id": 0,
        "i": _count("$screenings", {"$eq": ["$$this.decision", "include"]}),
        "e": _count("$screenings", {"$eq": ["$$this.decision", "exclude"]}),
        "sessions": 1,
    }
    facets: Document = {"screening": [_group(["$i", "$e"])]}
    for stage in project["stages"]:
        here = {"$eq": ["$$this.stage_id", stage["id"]]}
        candidate, reconciling = {"$not": "$$this.reconciliation"}, "$$this.reconciliation"
        sessions = [
            _count("$sessions", here, candidate, "$$this.completed"),
            _count("$sessions", here, candidate),
            _count("$sessions", here, reconciling, "$$this.completed"),
            _count("$sessions", here, reconciling),
        ]
        facets[stage["id"]] = [
            {"$match": {"sessions.stage_id": stage["id"]}},
            _group(["$i", "$e", *sessions]),
        ]
    return fields, facets


def _other_families(fields: Document, facets: Document) -> None:
    fields.update(search_id=1, screenings=1, reservations=1)
    fields.update(
        {f"answers.{it}": 1 for it in ("stage_id", "question_id", "version", "suppressed")}
    )
    seat = [
        "$sessions.member_id",
        "$sessions.stage_id",
        "$sessions.reconciliation",
        "$sessions.completed",
    ]
    given = {"$filter": {"input": "$answers", "cond": {"$not": "$$this.suppressed"}}}
    answered = {"$setUnion": {"$map": {"input": given, "in": "$$this.question_id"}}}
    facets.update(
        searches=[_group("$search_id")],
        voters=[
            {"$unwind": "$screenings"},
            _group(["$screenings.member_id", "$screenings.decision", "$i", "$e"]),
        ],
        annotators=[
            {"$match": {"sessions": {"$exists": True}}},
            {"$set": {"slots": {"$size": "$sessions"}}},
            {"$unwind": "$sessions"},
            _group([*seat, "$slots", "$i", "$e"]),
        ],
        answers=[{"$unwind": "$answers"}, _group("$answers")],
        answered=[
            {"$match": {"answers": {"$exists": True}}},
            {"$project": {"questions": answered}},
            {"$unwind": "$questions"},
            _group("$questions"),
        ],
    )


def live_figures(database: Database[Any], name: str, all_families: bool = False) -> Figures:
    """Keyed by selection and path, so that each can be looked up in a bundle."""
    project = database.projects.find_one({"_id": name})
    assert project
    fields, facets = _overview_stages(project)
    if all_families:
        _other_families(fields, facets)
    pipeline = [{"$match": {"project_id": name}}, {"$project": fields}, {"$facet": facets}]
    [groups] = database.studies.aggregate(pipeline)
    figures = _overview_figures(project, groups)
    if all_families:
        figures.update(_other_figures(groups))
    return dict(figures)


def _verdict(includes: int, excludes: int) -> str:
    votes, lead = includes + excludes, includes - excludes
    if votes < 2 or not lead or 3 * abs(lead) < votes:
        return "insufficient"
    return "included" if lead > 0 else "excluded"


def _class(includes: int, excludes: int) -> str:
    return "excluded" if _verdict(includes, excludes) == "excluded" else "unexcluded"


def _overview_figures(project: Document, groups: Document) -> Counter[tuple[str, ...]]:
    figures: Counter[tuple[str, ...]] = Counter()
    for group in groups["screening"]:
        figures["project-screening@project", _verdict(*group["_id"])] += group["n"]
        figures["search-population@project", "studies"] += group["n"]
    for stage in project["stages"]:
        scope = f"stage:{stage['id']}"
        for group in groups[stage["id"]]:
            includes, excludes, completed, started, reconciled, reconciling = group["_id"]
            of_class = _class(includes, excludes)
            if started:
                state = "completed" if completed >= 2 else "in_progress"
                figures[f"stage-annotation@{scope}", of_class, state] += group["n"]
            if reconciling or completed >= 2:
                state = "completed" if reconciled else "in_progress" if reconciling else "available"
                figures[f"domain-reconciliation@{scope}", of_class, state] += group["n"]
    return figures


def _other_figures(groups: Document) -> Counter[tuple[str, ...]]:
    figures: Counter[tuple[str, ...]] = Counter()
    for group in groups["searches"]:
        figures[f"search-population@systematic-search:{group['_id']}", "studies"] = group["n"]
    for group in groups["voters"]:
        member, decision, *_ = group["_id"]
        figures[f"membership-screening@membership:{member}", f"{decision}d"] += group["n"]
    for group in groups["annotators"]:
        member, stage, reconciling, completed, _, *votes = group["_id"]
        metric = "domain-reconciliation" if reconciling else "membership-stage-annotation"
        state = "completed" if completed else "in_progress"
        figures[f"{metric}@membership-stage:{member}:{stage}", _class(*votes), state] += group["n"]
    for group in groups["answers"]:
        field = "suppressed" if group["_id"]["suppressed"] else "answers"
        figures[f"question-answers@project-question:{group['_id']['question_id']}", field] += group[
            "n"
        ]
    for group in groups["answered"]:
        figures[f"question-answers@project-question:{group['_id']}", "studies"] = group["n"]
    return figures


def same_figures(bundle: Bundle, figures: Figures) -> Figures:
    """The bundle's values for the keys of `figures`."""
    found = {}
    for selection, *path in figures:
        value: Any = bundle[selection]
        for name in path:
            value = value[name]
        found[selection, *path] = value
    return found
