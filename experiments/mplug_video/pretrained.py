"""Models from Hugging Face, by name or from a folder: the decoder, and CLIP for curation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedlab.core import InputError

from ..reading import library
from .clips import Clip
from .decoder import Decoder

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_SPREAD = (0.26862954, 0.26130258, 0.27577711)


def _load(key: str, kind: str, name: str) -> tuple[Any, Any]:
    """Its own code and pickled weights are never loaded."""
    transformers = library("transformers", "video")
    transformers.logging.disable_progress_bar()
    try:
        model = getattr(transformers, kind).from_pretrained(
            name,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,
            dtype=torch.float32,
        )
        return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{key}: cannot load '{name}'. Give a model's name on Hugging Face, or the full path "
            f"of its folder, with safetensors weights. ({str(error).partition(chr(10))[0]})"
        ) from None


class NamedDecoder(Decoder):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, self._tokenizer = _load("model.decoder", "AutoModelForCausalLM", name)
        self.end = self._tokenizer.eos_token_id
        if self.end is None:
            raise InputError(f"model.decoder: '{name}' has no end token, so it writes no text.")

    @property
    def embedding(self) -> Any:
        return self.model.get_input_embeddings()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens).strip()

    def features(self, embedded: Tensor) -> Tensor:
        return self.model.base_model(inputs_embeds=embedded, use_cache=False).last_hidden_state

    def logits(self, features: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(features)


@torch.no_grad()
def clip_similarities(name: str, clips: list[Clip]) -> list[float]:
    """The cosine between each title's feature and the mean feature of its frames."""
    model, tokenizer = _load("data.clip_model", "CLIPModel", name)
    size = model.config.vision_config.image_size
    longest = model.config.text_config.max_position_embeddings
    mean, spread = (torch.tensor(numbers)[:, None, None] for numbers in (_CLIP_MEAN, _CLIP_SPREAD))
    scores = []
    for clip in clips:
        pixels = F.interpolate(clip.frames / 255, (size, size), mode="bicubic", antialias=True)
        title = tokenizer([clip.title], truncation=True, max_length=longest, return_tensors="pt")
        found = model(input_ids=title["input_ids"], pixel_values=(pixels - mean) / spread)
        scores.append(float(F.cosine_similarity(found.image_embeds.mean(0), found.text_embeds)))
    return scores
