"""``compare``, and what every experiment shares: tuning, seeds, cached results and statistics."""

from orthokit.experiments._cache import ResultCache
from orthokit.experiments._compare import Comparison, compare
from orthokit.experiments._statistics import Difference, paired_difference
from orthokit.experiments._tuning import Candidate, Result, Settings, tune_and_repeat
