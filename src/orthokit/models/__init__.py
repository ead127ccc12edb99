"""Networks by name: our own for small images, and those of timm and torchvision."""

from orthokit.models._architecture import Architecture, build
from orthokit.models._networks import NETWORKS, Shape
from orthokit.models._zoo import PHOTO_MODEL, PHOTO_STAGES, ZooEntry, zoo_entry, zoo_model
