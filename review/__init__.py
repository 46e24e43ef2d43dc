"""The systematic-review catalogue: screening, annotation and reconciliation of studies."""

from truetally.review.catalogue import CATALOGUE

__all__ = ["CATALOGUE"]
