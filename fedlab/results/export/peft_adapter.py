"""An adapter and the head, in the two files that peft loads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from fedlab.adapters.layers import is_transposed
from fedlab.core import InputError
from fedlab.core.published import Published

from ..predictor import Trained

TASK_TYPES = {
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForCausalLM": "CAUSAL_LM",
}
_ALWAYS_LOADED = ("classifier", "score", "pre_classifier")
"""peft looks for these layers in every adapter of the type SEQ_CLS."""


def write_adapter(trained: Trained, published: Published, folder: Path, changed: list[str]) -> None:
    """`changed` names layers that differ from the published ones, though they did not train."""
    adapter, adapted, module = (
        trained.experiment.adapter,
        trained.network.adapted,
        trained.network.module,
    )
    assert adapter and adapted
    if trained._base:
        raise InputError(
            f"this adapter fits the base that came from model.weights, and not {published.id} as "
            "it is published. Add --merge."
        )
    first = {name: p for name, p in adapted.module.named_parameters() if p.requires_grad}
    config, tensors = adapter.as_peft(module, first)
    task_type = TASK_TYPES.get(published.auto_class)
    whole = _whole_layers(module, [*adapted.head, *changed], task_type)
    prefix = "base_model" if config.is_prompt_learning else "base_model.model"
    for name in whole:
        tensors |= module.get_submodule(name).state_dict(prefix=f"{prefix}.{name}.")
    _complete(config, module, published, whole)
    config.save_pretrained(str(folder))
    distinct = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
    save_file(distinct, folder / "adapter_model.safetensors", {"format": "pt"})


def _whole_layers(module: nn.Module, head: Iterable[str], task_type: str | None) -> list[str]:
    """The head, what shares its weights, and all else that peft will look for."""
    layers, wanted = dict(module.named_modules()), [*head]
    weights = {p for name in wanted for p in layers[name].parameters()}
    wanted += [name for name, part in layers.items() if weights & {*part.parameters(False)}]
    wanted += _ALWAYS_LOADED if task_type == "SEQ_CLS" else ()
    found = [name for name in layers if f".{name}".endswith(tuple(f".{one}" for one in wanted))]
    return [name for name in found if not name.startswith(tuple(f"{one}." for one in found))]


def _complete(config: Any, module: nn.Module, published: Published, whole: list[str]) -> None:
    config.base_model_name_or_path, config.revision = published.id, published.revision
    config.task_type = TASK_TYPES.get(published.auto_class)
    config.modules_to_save, config.inference_mode = whole or None, True
    if config.task_type is None:  # peft has none for images
        kind = type(module)
        config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    if config.peft_type == "LORA":
        config.fan_in_fan_out = any(map(is_transposed, module.modules()))
