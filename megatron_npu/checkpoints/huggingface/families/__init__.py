"""The model families that convert, one to a file.

To add a family, add a module here that sets `FAMILY` to an instance of its `Family` subclass. It is
found by being in this folder. A module whose name starts with an underscore holds what several
families share, and is not searched.
"""

import importlib
import pkgutil

from megatron_npu.checkpoints.huggingface.family import Config, Family
from megatron_npu.errors import UnsupportedError


def all_families() -> dict[str, Family]:
    """Return the families by `model_type`, in the order in which an export tries them."""
    families = [
        importlib.import_module(f"{__name__}.{module.name}").FAMILY
        for module in pkgutil.iter_modules(__path__)
        if not module.name.startswith("_")
    ]
    families.sort(key=lambda family: (family.order, family.model_type))
    return {family.model_type: family for family in families}


def family_of(config: Config) -> Family:
    """Return the family that a config.json names, or refuse an architecture that has none."""
    families, model_type = all_families(), config.get("model_type")
    for family in families.values():
        if model_type and model_type == family.multimodal_type:
            return family
    if not isinstance(model_type, str) or model_type not in families:
        raise UnsupportedError(
            f"The architecture {model_type!r} is not supported. These are: {', '.join(families)}."
        )
    return families[model_type]
