"""``inspect``: a look inside a model."""

from orthokit.inspection._inspect import inspect
from orthokit.inspection._inspection import Inspection
