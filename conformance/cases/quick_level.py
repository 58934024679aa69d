"""Which cases the quick level has.

A simulator runs only the cases that are marked `quick`. A device runs every case that takes little time, so a new case
joins its quick level unless a pattern here leaves it out.
"""

import fnmatch
import re

from ..harness.case import Case

#: These take long, because they are large or because they compile many kernels.
_COSTLY = (
    *("*/statistics/*", "*no-late-compile", "*/many-calls", "*/pairs-*", "*/thin-tail", "*/launch-limits"),
    *("*v151936*", "*v262144*", "*v1048576*", "*wide*", "*/largest-*", "*-largest-vocabulary", "*/k70000"),
    *("*/every-option-after-long-lists", "*/every-option-with-high-ids", "*/every-option-in-many-rows"),
    *("*/longest-history", "*/long-word-*", "store_outputs/*/most-rows"),
)
#: Nearly all that these catch, another case of the quick level catches too.
_REDUNDANT = ("*/seeded/*", "*/row-shapes-float16", "*/large-batch", "*garbage-int32", "*/every-option-strong")
_LEFT_OUT = re.compile("|".join(map(fnmatch.translate, (*_COSTLY, *_REDUNDANT))))


def is_quick(case: Case, is_slow: bool) -> bool:
    return case.quick or not (is_slow or _LEFT_OUT.match(case.id))
