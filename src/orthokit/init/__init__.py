"""Starting weights. Each function changes a module in place, returns it, and undoes itself if it fails."""

from orthokit.init._fit_head import fit_head_
from orthokit.init._from_data import from_data_, lsuv_
from orthokit.init._orthogonal import orthogonal_
from orthokit.init._sample import balanced_order
from orthokit.init._sup_walsh import sup_walsh_

__all__ = ["balanced_order", "fit_head_", "from_data_", "lsuv_", "orthogonal_", "sup_walsh_"]
