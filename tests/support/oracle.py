"""The review statistics by brute force, study by study. It shares no code with the product."""

import math
from collections import Counter
from fractions import Fraction
from urllib.parse import unquote

CLASSES = ("unexcluded", "excluded")
ARRAYS_READ = {
    "project-screening": ["screenings"],
    "reviewer-screening": ["screenings"],
    "membership-screening": ["screenings"],
    "stage-annotation": ["screenings", "sessions"],
    "membership-stage-annotation": ["screenings", "sessions", "reservations"],
    "reviewer-annotation": ["screenings", "sessions", "reservations"],
    "domain-reconciliation": ["screenings", "sessions"],
    "question-answers": ["answers"],
    "search-population": [],
    "derived-summary": ["screenings", "sessions"],
}


def expected(project, studies, selection, tracking=False, also_hidden=()):
    """A block's values. `studies` may hold other projects' and hidden ones too."""
    metric, scope = str(selection).split("@", 1)
    kind, *arguments = [unquote(part) for part in scope.split(":")]
    visible = visible_studies(project, studies, also_hidden)
    sound = [it for it in visible if all(is_sound(it, name) for name in ARRAYS_READ[metric])]
    block = getattr(Review(project, sound, tracking), f"{metric}_at_{kind}".replace("-", "_"))
    values = block(*arguments)
    if kind.startswith("membership"):
        values["investigator_id"] = entry(project, "members", arguments[0]).get("investigator_id")
    if len(sound) < len(visible):
        values["unclassified"] = {"count": len(visible) - len(sound)}
    return values


def visible_studies(project, studies, also_hidden=()):
    hidden = [it["id"] for it in array(project, "searches") if is_hidden(it)] + list(also_hidden)
    return [
        study
        for study in studies
        if study.get("project_id") == project["_id"] and study.get("search_id") not in hidden
    ]


def system_selections(project, studies):
    """Those of the questions that the project does not list."""
    listed = [it["id"] for it in array(project, "questions")]
    stages = {it["id"]: it for it in array(project, "stages")}
    places = {
        (answer["stage_id"], answer["question_id"], int(float(str(setting(answer, "version", 1)))))
        for study in visible_studies(project, studies)
        if is_sound(study, "answers")
        for answer in array(study, "answers")
    }
    places |= {(key, it, 1) for key in stages for it in array(stages[key], "system_questions")}
    questions = {question for _, question, _ in places if question not in listed}
    places |= {(key, it, 1) for key in stages for it in array(stages[key], "questions")}
    scopes = [f"project-question:{escape(it)}" for it in sorted(questions)]
    scopes += [
        f"stage-question-version:{escape(stage)}:{escape(question)}:{version}"
        for stage, question, version in sorted(places)
        if stage in stages and question in questions
    ]
    return [f"question-answers@{scope}" for scope in scopes]


def all_selections(project, studies=()):
    """Without `studies`, it leaves out the system questions that only their answers reveal."""
    members, stages = ids(array(project, "members")), ids(array(project, "stages"))
    versions = {it["id"]: int(setting(it, "version", 1)) for it in array(project, "questions")}
    searches = ids(it for it in array(project, "searches") if not is_hidden(it))
    found = ["project-screening@project", "search-population@project", "derived-summary@project"]
    found += [f"search-population@systematic-search:{search}" for search in searches]
    found += [f"question-answers@project-question:{escape(question)}" for question in versions]
    for member in members:
        found += [f"{it}-screening@membership:{member}" for it in ("reviewer", "membership")]
    for stage in stages:
        for metric in ("stage-annotation", "domain-reconciliation", "derived-summary"):
            found.append(f"{metric}@stage:{stage}")
        for metric in ("membership-stage-annotation", "reviewer-annotation"):
            found += [f"{metric}@membership-stage:{member}:{stage}" for member in members]
        found += [f"domain-reconciliation@membership-stage:{member}:{stage}" for member in members]
    for stage in array(project, "stages"):
        for question in dict.fromkeys(array(stage, "questions") + array(stage, "system_questions")):
            scope = f"stage-question-version:{escape(stage['id'])}:{escape(question)}"
            found += [f"question-answers@{scope}:{n + 1}" for n in range(versions.get(question, 0))]
    return found + system_selections(project, studies)


def escape(text):
    return text.replace("%", "%25").replace(":", "%3A")


def ids(entries):
    return [escape(it["id"]) for it in entries]


def array(document, name):
    return document.get(name) or []


def setting(document, name, default):
    return default if document.get(name) is None else document[name]


def entry(project, name, wanted):
    (found,) = [it for it in array(project, name) if it["id"] == wanted]
    return found


def is_hidden(search):
    return search.get("state") in ("importing", "deleted")


def is_flag(value):
    return value is None or value is True or value is False


def is_version(value):
    if hasattr(value, "to_decimal"):
        value = float(value.to_decimal())
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value is None or (is_number and 1 <= value < 2**63 and value % 1 == 0)


def is_sound(study, name):
    items = study.get(name)
    if items is None:
        return True
    if not isinstance(items, list) or any(not isinstance(it, dict) for it in items):
        return False
    id_fields = {"screenings": ["member_id"], "answers": ["stage_id", "question_id"]}
    for field in id_fields.get(name, ["member_id", "stage_id"]):
        if any(type(it.get(field)) is not str for it in items):
            return False
    if name == "screenings":
        return all(type(it) is str and it in ("include", "exclude") for it in votes(study).values())
    if name == "sessions":
        return all(is_flag(it.get("reconciliation")) for it in items) and all(
            is_flag(completed)
            for it in items
            for completed in sessions(study, it["stage_id"], it.get("reconciliation")).values()
        )
    if name == "answers":
        return all(is_flag(it.get("suppressed")) and is_version(it.get("version")) for it in items)
    return True


def votes(study):
    return {it["member_id"]: it.get("decision") for it in array(study, "screenings")}


def sessions(study, stage, reconciliation=False):
    """Member to completed."""
    return {
        it["member_id"]: setting(it, "completed", False)
        for it in array(study, "sessions")
        if it["stage_id"] == stage and bool(it.get("reconciliation")) == bool(reconciliation)
    }


def includes_and_excludes(study):
    decisions = list(votes(study).values())
    return decisions.count("include"), decisions.count("exclude")


def profiles(keys, *names):
    return [
        {**dict(zip(names, key, strict=True)), "studies": count}
        for key, count in sorted(Counter(keys).items())
    ]


def count_states(states, *names):
    return {"total": len(states), **{name: states.count(name) for name in names}}


def percent(part, whole):
    return math.floor(Fraction(part, whole) * 1000) / 10 if whole else None


def count_answers(per_study):
    kept = [[it for it in answers if not it.get("suppressed")] for answers in per_study]
    return {
        "answers": sum(map(len, kept)),
        "studies": sum(1 for answers in kept if answers),
        "suppressed": sum(map(len, per_study)) - sum(map(len, kept)),
    }


class Review:
    def __init__(self, project, studies, tracking):
        self.project, self.studies, self.tracking = project, studies, tracking
        screening = project.get("screening") or {}
        self.min_votes = int(setting(screening, "min_votes", 2))
        self.min_agreement = Fraction(*map(int, setting(screening, "min_agreement", [1, 3])))
        self.searches = sum(not is_hidden(it) for it in array(project, "searches"))

    def verdict(self, study):
        i, e = includes_and_excludes(study)
        if i + e < self.min_votes or i == e or Fraction(abs(i - e), i + e) < self.min_agreement:
            return "insufficient"
        return "included" if i > e else "excluded"

    def is_overscreened(self, study):
        i, e = includes_and_excludes(study)
        if self.min_votes % 2 == 0 and i > 0 and e > 0:
            return i + e > self.min_votes + 1
        return i + e > self.min_votes

    def stage(self, stage):
        return entry(self.project, "stages", stage)

    def target(self, stage):
        return int(setting(self.stage(stage), "session_target", self.min_votes))

    def of_class(self, name, stage):
        verdicts = ["excluded"] if name == "excluded" else ["included", "insufficient"]
        if self.stage(stage).get("included_only"):
            verdicts = [it for it in verdicts if it == "included"]
        return [it for it in self.studies if self.verdict(it) in verdicts]

    def project_screening_at_project(self):
        verdicts = [self.verdict(it) for it in self.studies]
        over = [self.verdict(it) for it in self.studies if self.is_overscreened(it)]
        tallies = [includes_and_excludes(it) for it in self.studies]
        return {
            **count_states(verdicts, "included", "excluded", "insufficient"),
            "started": sum(i + e > 0 for i, e in tallies),
            "not_started": tallies.count((0, 0)),
            "sufficient": sum(it != "insufficient" for it in verdicts),
            "conflicted": sum(
                verdict == "insufficient" and i > 0 and e > 0
                for verdict, (i, e) in zip(verdicts, tallies, strict=True)
            ),
            "overscreened": len(over),
            "overscreened_included": over.count("included"),
            "overscreened_excluded": over.count("excluded"),
            "overscreened_undecided": over.count("insufficient"),
            "profiles": profiles(tallies, "includes", "excludes"),
        }

    def reviewer_screening_at_membership(self, member):
        def state(study):
            if member in votes(study):
                return "screened"
            return "available" if self.verdict(study) == "insufficient" else "unavailable"

        return count_states(list(map(state, self.studies)), "screened", "available", "unavailable")

    def membership_screening_at_membership(self, member):
        cast = [votes(it) for it in self.studies if member in votes(it)]
        own = [(it[member], len(it) >= self.min_votes) for it in cast]
        return {
            **self.reviewer_screening_at_membership(member),
            "included": sum(decision == "include" for decision, _ in own),
            "excluded": sum(decision == "exclude" for decision, _ in own),
            "profiles": profiles(own, "decision", "enough_votes"),
        }

    def stage_annotation_at_stage(self, stage):
        target = self.target(stage)
        values = {"target": target}
        for name in CLASSES:
            work = [list(sessions(it, stage).values()) for it in self.of_class(name, stage)]
            shapes = [(it.count(True), it.count(False)) for it in work]
            values[name] = {
                "total": len(work),
                "not_started": work.count([]),
                "completed": sum(it.count(True) >= target for it in work),
                "in_progress": sum(bool(it) and it.count(True) < target for it in work),
                "over_annotated": sum(len(it) > target for it in work),
                "profiles": profiles(shapes, "completed", "in_progress"),
            }
        return values

    def annotation_state(self, study, member, stage):
        candidates, options = sessions(study, stage), self.stage(stage)
        if member in candidates:
            return "completed" if candidates[member] else "in_progress"
        if options.get("active") is False or options.get("mode") == "screening":
            return "unavailable"
        if options.get("hide_excluded") and self.verdict(study) == "excluded":
            return "unavailable"
        reserved = array(study, "reservations") if self.tracking else []
        holders = {it["member_id"] for it in reserved if it["stage_id"] == stage}
        if member in holders or len(holders | set(candidates)) < self.target(stage):
            return "available"
        return "unavailable"

    def member_classes(self, state, member, stage):
        return {
            name: count_states(
                [state(it, member, stage) for it in self.of_class(name, stage)],
                *("completed", "in_progress", "available", "unavailable"),
            )
            for name in CLASSES
        }

    def membership_stage_annotation_at_membership_stage(self, member, stage):
        return self.member_classes(self.annotation_state, member, stage)

    def reviewer_annotation_at_membership_stage(self, member, stage):
        grouping = setting(self.stage(stage), "excluded_grouping", "with_unexcluded")
        states = [
            self.annotation_state(it, member, stage) for it in self.of_class("unexcluded", stage)
        ]
        others = [
            self.annotation_state(it, member, stage) for it in self.of_class("excluded", stage)
        ]
        if grouping == "with_unexcluded":
            states += others
        if grouping == "unavailable":
            states += ["unavailable"] * len(others)
        names = ("completed", "in_progress", "available", "unavailable")
        limit = self.stage(stage).get("max_in_progress", 100)
        return {
            **count_states(states, *names),
            "excluded": count_states(others, *names) if grouping == "separate" else None,
            "at_capacity": limit is not None and states.count("in_progress") >= limit,
        }

    def reconciliation_state(self, study, stage):
        reconciled = sessions(study, stage, True)
        if reconciled:
            return "completed" if True in reconciled.values() else "in_progress"
        ready = list(sessions(study, stage).values()).count(True) >= self.target(stage)
        return "available" if ready else "not_ready"

    def domain_reconciliation_at_stage(self, stage):
        values = {}
        for name in CLASSES:
            states = [self.reconciliation_state(it, stage) for it in self.of_class(name, stage)]
            counts = count_states(states, "completed", "in_progress", "available", "not_ready")
            values[name] = {**counts, "started": counts["in_progress"] + counts["completed"]}
        return values

    def reconciler_state(self, study, member, stage):
        reconciled = sessions(study, stage, True)
        if member in reconciled:
            return "completed" if reconciled[member] else "in_progress"
        allowed = self.stage(stage).get("self_reconciliation") or member not in sessions(
            study, stage
        )
        if allowed and self.reconciliation_state(study, stage) == "available":
            return "available"
        return "unavailable"

    def domain_reconciliation_at_membership_stage(self, member, stage):
        return self.member_classes(self.reconciler_state, member, stage)

    def question_answers_at_stage_question_version(self, stage, question, version):
        def matches(answer):
            place = answer["stage_id"], answer["question_id"]
            given = float(str(setting(answer, "version", 1)))
            return place == (stage, question) and given == int(version)

        return count_answers([list(filter(matches, array(it, "answers"))) for it in self.studies])

    def question_answers_at_project_question(self, question):
        return count_answers(
            [
                [it for it in array(study, "answers") if it["question_id"] == question]
                for study in self.studies
            ]
        )

    def search_population_at_systematic_search(self, search):
        return {"studies": sum(it.get("search_id") == search for it in self.studies)}

    def search_population_at_project(self):
        return {"studies": len(self.studies), "searches": self.searches}

    def derived_summary_at_project(self):
        screening = self.project_screening_at_project()
        return {
            **self.search_population_at_project(),
            "members": len(array(self.project, "members")),
            "included": screening["included"],
            "excluded": screening["excluded"],
            "screening_percent": percent(screening["sufficient"], len(self.studies)),
        }

    def derived_summary_at_stage(self, stage):
        pool = len(self.of_class("unexcluded", stage))
        annotated = self.stage_annotation_at_stage(stage)["unexcluded"]["completed"]
        reconciled = self.domain_reconciliation_at_stage(stage)["unexcluded"]["completed"]
        return {
            "pool": pool,
            "annotation_percent": percent(annotated, pool),
            "reconciliation_percent": percent(reconciled, pool),
        }
