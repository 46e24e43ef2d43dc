"""Writes the review's documents as the platform of examples/syrf.py stores them."""

from uuid import NAMESPACE_OID, UUID, uuid5

from bson import Binary

_IDS = {"_id", "id", "project_id", "search_id", "member_id", "stage_id", "question_id"}
_IDS |= {"investigator_id", "questions"}
_ENUMS = {
    "decision": ["exclude", "include"],
    "completed": [False, True],
    "role": ["reviewer", "admin", "owner"],
    "state": ["visible", "importing", "deleted"],
    "mode": ["both", "screening", "annotation"],
}
_ENTRY = {
    "id": "_id",
    "completed": "Status",
    "text": "Question",
    "mode": "ReviewMode",
    "session_target": "SessionCountTarget",
    "questions": "AnnotationQuestions",
    "min_votes": "NumberScreened",
    "min_agreement": "Ratio",
}
STUDY_PATHS = {
    "search_id": "SystematicSearchId",
    "screenings": "ScreeningInfo.Screenings",
    "sessions": "ExtractionInfo.Sessions",
    "answers": "ExtractionInfo.Annotations",
}
_PROJECT_PATHS = {
    "screening": "AgreementThreshold",
    "members": "Memberships",
    "searches": "SystematicSearches",
    "questions": "AnnotationQuestions",
}
_STAGE_SETTINGS = {"id", "name", "active", "mode", "session_target", "hide_excluded", "questions"}


def guid(name):
    return str(uuid5(NAMESPACE_OID, name))


def with_guids(value, field=""):
    """The same document in our own shape, with the text of a GUID for each id."""
    if isinstance(value, dict):
        return {name: with_guids(it, name) for name, it in value.items()}
    if isinstance(value, list):
        return [with_guids(it, field) for it in value]
    return guid(value) if field in _IDS and isinstance(value, str) else value


def without_what_the_platform_lacks(project):
    stages = [
        {it: stage[it] for it in stage if it in _STAGE_SETTINGS} for stage in project["stages"]
    ]
    return {**{it: project[it] for it in project if it != "visibility"}, "stages": stages}


def stored_id(text):
    return Binary(UUID(text).bytes_le, 3)


def stored_value(value, field):
    if isinstance(value, dict):
        names = {**_ENTRY, "version": "QuestionVersion" if field == "answers" else "Version"}
        return {names.get(it) or pascal(it): stored_value(value[it], it) for it in value}
    if isinstance(value, list):
        return [stored_value(it, field) for it in value]
    if field in _IDS and isinstance(value, str):
        return stored_id(value)
    return _ENUMS[field].index(value) if value in _ENUMS.get(field, ()) else value


def pascal(name):
    return name if name == "_id" else name.title().replace("_", "")


def stored_study(study):
    return _stored(study, STUDY_PATHS)


def stored_project(project):
    return _stored(project, _PROJECT_PATHS)


def _stored(document, paths):
    stored = {}
    for name, value in document.items():
        parent, _, leaf = (paths.get(name) or pascal(name)).rpartition(".")
        (stored.setdefault(parent, {}) if parent else stored)[leaf] = stored_value(value, name)
    return stored
