"""Networks by name: our own, timm's and torchvision's. And a user's own."""

from orthokit.models._architecture import Architecture, build
from orthokit.models._certified import CERTIFIED, certified_network
from orthokit.models._certified_recipe import (
    certified_defaults,
    certified_groups,
    certified_optimizer,
    finish_certified_,
)
from orthokit.models._custom import CUSTOM, Factory, custom_entry, load_object, model_factory, names_code
from orthokit.models._networks import NETWORKS, Shape
from orthokit.models._zoo import PHOTO_MODEL, PHOTO_STAGES, ZooEntry, zoo_entry, zoo_model
