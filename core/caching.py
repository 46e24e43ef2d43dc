"""A `cached_property` that is safe across a fork.

Before Python 3.12, all instances of a class share one lock for each such property. A child that is
forked while another thread computes the property would wait for that lock for ever.
"""

import functools
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __init__(self, func):
            super().__init__(func)
            self.lock = nullcontext()


__all__ = ["cached_property"]
