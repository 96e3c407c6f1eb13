"""The models of Transformers: for text, for images, and language models."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedlab.base.errors import cause_of
from fedlab.base.extras import hf_library, quiet_transformers
from fedlab.core import InputError, Schema
from fedlab.core.frozen import layers_named
from fedlab.core.published import Published
from fedlab.data.schema import CAUSAL_LM
from fedlab.data.spelling import places_among

from .base import Pretrained

_PROBLEMS = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_LOCAL = {"trust_remote_code": False, "local_files_only": True}


class HuggingFace(Pretrained):
    """A pretrained model of Transformers, with its own tokenizer or image processor."""

    def takes_images(self, schema: Schema) -> bool:
        return not schema.text and (self.folder / "preprocessor_config.json").is_file()

    def image_processor(self) -> Any:
        with self._loading() as transformers:
            return transformers.AutoImageProcessor.from_pretrained(self.folder, **_LOCAL)

    def _tokenizer(self) -> Any:
        files = {path.name for path in self.folder.iterdir()}
        if "preprocessor_config.json" in files and "tokenizer_config.json" not in files:
            raise InputError(f"model.id: {self.id} takes images, not text.")
        with self._loading() as transformers:
            config = transformers.AutoConfig.from_pretrained(self.folder, **_LOCAL)
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, **_LOCAL)
        # Without its files, Transformers makes one up that knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(f"model.id: {self.id} has no tokenizer. Save one into its folder.")
        if positions := getattr(config, "max_position_embeddings", None):
            positions -= 2 * (positions % 8 == 2)  # RoBERTa and its kin count from 2, up to 514
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        tokenizer.padding_side = tokenizer.truncation_side = "right"
        return tokenizer

    def _why_one_at_a_time(self) -> str | None:
        return "vmap does not run the models of Transformers"

    def _agree(self, schema: Schema) -> tuple[Schema, list[str]]:
        if self.takes_images(schema):
            return self._agree_on_images(schema)
        if schema.mean:
            raise InputError(f"model.id: {self.id} takes text. Set data.text to its column.")
        return schema, []

    def _load(self, schema: Schema) -> nn.Module:
        kind, options = self._kind(schema)
        with self._loading() as transformers:
            module, report = getattr(transformers, kind).from_pretrained(
                self.folder,
                use_safetensors=True,
                use_kernels=False,  # or it runs code from the Hub, by default
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **_LOCAL,
                **options,
            )
        new = sorted({*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])})
        if schema.task != CAUSAL_LM:
            new += self._fit_head(module, schema, new)
        body = f"{module.base_model_prefix}."
        lost = [n for n in new if schema.task == CAUSAL_LM or n.startswith(body)]
        if lost := [name for name in lost if ".pooler." not in name]:
            raise InputError(
                f"model.id: the weights of {self.id} do not fit a {type(module).__name__}: "
                f"they lack '{lost[0]}'. Choose a model for this task."
            )
        module.new_layers = [*dict.fromkeys(name.rpartition(".")[0] for name in new)]
        module.replaces_head = bool(report["mismatched_keys"])
        module.config.use_cache = False
        if schema.task == CAUSAL_LM:
            self._require_causal(module)
            # Without the publisher's sampling and penalties, so that generation is greedy.
            marks = {
                k: getattr(module.generation_config, k) for k in ("bos_token_id", "eos_token_id")
            }
            module.generation_config = hf_library("transformers").GenerationConfig(**marks)
        if schema.text:
            module.config.pad_token_id = self._tokenizer().pad_token_id
            module.load_tokenizer = self._tokenizer  # for an adapter that works with tokens
        if self.takes_images(schema) and self.preprocess:
            module.register_forward_pre_hook(ImageProcessing(self.image_processor()))
        return module

    @torch.no_grad()
    def _fit_head(self, module: Any, schema: Schema, new: list[str]) -> list[str]:
        """A published output layer is reordered if it has these labels, and else drawn anew."""
        inside = {*module.base_model.modules()}
        linear = [pair for pair in module.named_modules() if isinstance(pair[1], nn.Linear)]
        name, layer = linear[-1]
        if layer in inside or f"{name}.weight" in new:
            return []
        labels = json.loads((self.folder / "config.json").read_bytes()).get("id2label", {})
        order = [*places_among(schema.outputs, [labels[key] for key in sorted(labels, key=int)])]
        is_known = schema.task != "regression" and sorted(order) == [*range(len(order))]
        for tensor in layer.parameters():
            drawn = torch.randn_like(tensor) * 0.02 * (tensor.ndim > 1)
            tensor.data = tensor[order] if is_known else drawn
        return [f"{name}.weight"]

    def _head(self, module: Any, listed: list[str] | None, run: Callable[[], object]) -> list[str]:
        """Layers that were not pretrained always train."""
        if listed is not None:
            head = layers_named(module, listed, "adapter.head")
        elif module.can_generate():
            head = []
        else:
            others = (pair for pair in module.named_children() if pair[1] is not module.base_model)
            head = [name for name, part in others if any(True for _ in part.parameters())]
        inside = tuple(f"{name}." for name in head)
        return head + [name for name in module.new_layers if not f"{name}.".startswith(inside)]

    def _published(self, schema: Schema) -> Published:
        processor = self._tokenizer() if schema.text else None
        if self.takes_images(schema) and self.preprocess:
            processor = self.image_processor()
        place = self.id, self._pinned().revision, self.folder
        return Published(*place, *self._kind(schema), self.takes_images(schema), processor)

    def _kind(self, schema: Schema) -> tuple[str, dict[str, Any]]:
        if schema.task == CAUSAL_LM:
            return "AutoModelForCausalLM", {}
        if schema.task not in _PROBLEMS:
            raise InputError(f"model.name: hf has no model for {schema.task} data.")
        kind = "Image" if self.takes_images(schema) else "Sequence"
        return f"AutoModelFor{kind}Classification", {
            "id2label": dict(enumerate(schema.outputs)),
            "label2id": {name: place for place, name in enumerate(schema.outputs)},
            "problem_type": _PROBLEMS[schema.task],
        }

    @torch.no_grad()
    def _require_causal(self, module: nn.Module) -> None:
        """An encoder such as BERT would read the next token off its input."""
        one, other = module.eval()(input_ids=torch.tensor([[1, 2], [1, 3]])).logits[:, 0]
        if not torch.allclose(one, other, rtol=1e-4, atol=1e-5):
            raise InputError(
                f"model.id: {self.id} sees the tokens that it should predict. causal-lm needs a "
                "decoder, such as distilbert/distilgpt2."
            )

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        folder = self.folder
        try:
            with quiet_transformers() as transformers:
                self._require_own_model(json.loads((folder / "config.json").read_bytes()))
                yield transformers
        except InputError:
            raise
        except Exception as error:  # Transformers raises many kinds
            cause = cause_of(error)
            raise InputError(f"model.id: cannot load {self.id} for this data ({cause}).") from error

    def _require_own_model(self, config: dict[str, Any]) -> None:
        if "pretrained_cfg" in config:
            raise InputError(f"model.id: {self.id} is a model of timm. Set model.name=timm.")
        known = hf_library("transformers").CONFIG_MAPPING
        is_unknown = "auto_map" in config and config.get("model_type") not in known
        kernels = (own for key, own in config.items() if key.endswith("_implementation"))
        if is_unknown or "quantization_config" in config or any("/" in str(k) for k in kernels):
            raise InputError(
                f"model.id: {self.id} needs code of its own or kernels, which are never run. "
                "Choose a plain model that is not quantized."
            )


class ImageProcessing:
    """A hook and not a layer, so that the state_dict keeps its names."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, _module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        pixels = (inputs[0] * 255).round().clamp(0, 255).byte().expand(-1, 3, -1, -1).cpu()
        options = {"return_tensors": "pt", "input_data_format": "channels_first"}
        return (self.processor([*pixels.numpy()], **options)["pixel_values"].to(inputs[0].device),)
