"""Go on from a stopped trial of a foreign encoder that was stored with our head, not that of transformers' class."""

from torch import Tensor

from xlm_models.model import Model
from xlm_platform.models.transformers_model import ForeignTaskModel

_ENCODER = "encoder.theirs."
_DENSE = ["head.dense.weight", "head.dense.bias"]
_OUT = ["head.out.weight", "head.out.bias"]
# Their heads for sequences compute what ours did: a dense layer on the first token, tanh, and the output layer.
_WITH_TANH = ("albert", "bert", "camembert", "mpnet", "roberta", "xlm-roberta", "xlm-roberta-xl")


def present_names(model: Model, stored: dict[str, Tensor]) -> dict[str, str] | None:
    """Return the model's name for each stored weight, or None if its head computes something else than theirs did."""
    if not isinstance(model, ForeignTaskModel) or _OUT[0] not in stored:
        return {name: name for name in stored}
    is_tagger = model.task.kind == "tagging"
    prefix = f"theirs.{model.theirs.base_model_prefix}."
    names = {name: prefix + name.removeprefix(_ENCODER) for name in stored if name.startswith(_ENCODER)}
    our_head = _OUT if is_tagger else _DENSE + _OUT
    their_head = [name for name in model.state_dict() if name not in names.values()]
    if len(their_head) != len(our_head) or not (is_tagger or model.settings["model_type"] in _WITH_TANH):
        return None
    return names | dict(zip(our_head, their_head, strict=True))


def renamed(tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    """Rename weights, or an optimizer's state, whose keys are a weight's name, a slash and more."""
    result = {}
    for key, tensor in tensors.items():
        name, slash, kind = key.partition("/")
        result[names.get(name, name) + slash + kind] = tensor
    return result
