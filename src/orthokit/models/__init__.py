"""Networks by name: our own for small images, and those of timm and torchvision."""

from orthokit.models._architecture import Architecture, build
from orthokit.models._networks import NETWORKS
from orthokit.models._zoo import ZooEntry, zoo_entry

__all__ = ["NETWORKS", "Architecture", "ZooEntry", "build", "zoo_entry"]
