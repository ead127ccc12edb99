"""Starting weights. Each function changes a module in place, returns it, and undoes itself if it fails."""

from orthokit._core.batches import OnDemand as OnDemand
from orthokit.init._fit_head import fit_head_
from orthokit.init._from_data import from_data_, lsuv_
from orthokit.init._orthogonal import orthogonal_
from orthokit.init._projections import Projection
from orthokit.init._sup_walsh import sup_walsh_

# Other names above are shared with higher packages, and are not public.
__all__ = [
    "Projection",
    "fit_head_",
    "from_data_",
    "lsuv_",
    "orthogonal_",
    "sup_walsh_",
]
