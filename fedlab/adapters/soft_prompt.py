"""Puts vectors before each text of a model of Transformers, which is then called as ever."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedlab.data.rows import IGNORED


def prepend(module: Any, prompt: nn.Module) -> None:
    """`prompt()` gives the vectors, one in each row."""
    module.soft_prompt = prompt
    embedding = module.get_input_embeddings()
    inserter = _Inserter(len(prompt()), len(embedding.weight), module.can_generate())
    embedding.forward = partial(_embed, embedding, prompt)
    module.register_forward_pre_hook(inserter.before, with_kwargs=True)
    if module.can_generate():
        module.register_forward_hook(inserter.after, with_kwargs=True)
        module.generate = partial(inserter.generate, module)


def _embed(embedding: nn.Embedding, prompt: nn.Module, ids: Tensor) -> Tensor:
    """Ids past the vocabulary stand for the prompt.

    Given embeddings in place of ids, a decoder that classifies would not find a row's last token.
    """
    words = len(embedding.weight)
    of_words = type(embedding).forward(embedding, ids.clamp(max=words - 1))
    of_prompt = nn.functional.embedding((ids - words).clamp(min=0), prompt())
    return torch.where(ids[..., None] < words, of_words, of_prompt)


class _Inserter:
    def __init__(self, length: int, first_id: int, predicts_tokens: bool) -> None:
        self._length, self._first_id, self._predicts_tokens = length, first_id, predicts_tokens
        self._is_generating = False

    def before(
        self, _module: nn.Module, args: tuple, batch: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]] | None:
        if self._is_generating:
            return None
        if len(args) > 1 or (not args and batch.get("input_ids") is None):
            raise TypeError("a model with a prompt takes input_ids, and all else by its name")
        return (), self._inserted(batch | {"input_ids": args[0]} if args else batch)

    def after(self, _module: nn.Module, _args: tuple, batch: dict[str, Any], outputs: Any) -> None:
        """A language model's logits line up with the text that it was given."""
        if not self._is_generating:
            outputs.logits = outputs.logits[:, self._length - batch["input_ids"].shape[1] :]

    @torch.no_grad()
    def generate(
        self, module: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        """The prompt goes in once, and the cache carries it from there."""
        batch = self._inserted({"input_ids": input_ids, "attention_mask": attention_mask})
        vectors = module.get_input_embeddings()(batch.pop("input_ids"))
        self._is_generating = True
        try:
            new = type(module).generate(module, inputs_embeds=vectors, **batch, **options)
        finally:
            self._is_generating = False
        return torch.cat([input_ids.repeat_interleave(len(new) // len(input_ids), 0), new], 1)

    def _inserted(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The prompt comes right before each row's first token, after any padding on the left."""
        ids, mask = batch["input_ids"], batch.get("attention_mask")
        mask = torch.ones_like(ids) if mask is None else mask
        places = torch.arange(self._length, device=ids.device).expand(len(ids), -1)
        ones = torch.ones_like(places)
        order = torch.cat([ones, mask.cumsum(1) > 0], 1).argsort(dim=1, stable=True)

        def joined(new: Tensor, old: Tensor) -> Tensor:
            return torch.cat([new, old.expand(len(ids), -1)], 1).gather(1, order)

        found = {"input_ids": joined(self._first_id + places, ids)}
        found["attention_mask"] = joined(ones, mask)
        if (types := batch.get("token_type_ids")) is not None:
            found["token_type_ids"] = joined(0 * ones, types)
        if (positions := batch.get("position_ids")) is not None:
            found["position_ids"] = joined(places, positions + self._length)
        if (labels := batch.get("labels")) is not None and self._predicts_tokens:
            found["labels"] = joined(IGNORED * ones, labels)
        return batch | found
