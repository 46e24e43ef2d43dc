"""Runs the catalogue through the core alone, with no server."""

from truetally.core.classifier import Classifier, image_of
from truetally.core.deltas import Change, Deltas
from truetally.core.keys import encode_partition
from truetally.core.render import Renderer
from truetally.core.selection import as_selection
from truetally.review import CATALOGUE


def rows_of(project, studies):
    moves = Deltas(Classifier(CATALOGUE))
    for study in studies:
        moves.record([Change(1, None, image_of(CATALOGUE, study))])
    hidden = CATALOGUE.settings.hidden(CATALOGUE.settings.parse(project))
    return moves.visible(project["_id"], set(map(encode_partition, hidden)))


def renderer(project, rows, tracking=False):
    flags = frozenset(["tracking"] if tracking else [])
    return Renderer(CATALOGUE.settings.parse(project), flags, lambda key: rows.get(key, {}))


def resolve(selection):
    return CATALOGUE.resolve(as_selection(selection))


def block(project, studies, selection, tracking=False):
    return renderer(project, rows_of(project, studies), tracking).values(resolve(selection))


def faults(study):
    """By family, the field that it cannot classify."""
    classifier = Classifier(CATALOGUE)
    outcomes = classifier.outcomes(image_of(CATALOGUE, study).footprint)
    return {name: it.fault for name, it in zip(classifier.names, outcomes, strict=True) if it.fault}
