"""From texts to tokens, by a pretrained model's own tokenizer and chat template."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import Any

import numpy as np

from fedlab.base.errors import InputError, cause_of

from .tokens import Tokens

USUAL_LENGTH = 512
_BATCH_ROWS = 256


class TextEncoder:
    """Each method also returns how many rows it had to cut."""

    def __init__(self, tokenizer: Any, max_length: int | None) -> None:
        self.tokenizer, limit = tokenizer, tokenizer.model_max_length
        self.max_length = max_length or min(limit, USUAL_LENGTH)
        if self.max_length > limit:
            raise InputError(
                f"data.max_length is {max_length}, but the model takes {limit} tokens. Lower it."
            )

    def digest(self) -> str:
        """Parties with the same one give a text the same tokens."""
        facts = sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def texts(self, texts: np.ndarray) -> tuple[Tokens, int]:
        """One text or a pair in each row, to classify. The longer one of a pair is cut first."""
        least = self.tokenizer.num_special_tokens_to_add(pair=texts.shape[1] > 1) + texts.shape[1]
        if self.max_length < least:
            raise InputError(
                f"data.max_length leaves no room for text. Raise it to {least} or more."
            )
        parts: dict[str, list[np.ndarray]] = defaultdict(list, input_ids=[])
        cut = 0
        for rows in _batches(texts):
            found = self._encoded(*rows.T.tolist(), limit=self.max_length + 1)
            for place, ids in enumerate(found["input_ids"]):
                own = {name: part[place] for name, part in found.items()}
                if len(ids) > self.max_length:
                    again = self._encoded(*([text] for text in rows[place]), limit=self.max_length)
                    own, cut = {name: part[0] for name, part in again.items()}, cut + 1
                for name, part in own.items():  # a model takes no row without any token
                    parts[name].append(_compact(part or [self._pad if name == "input_ids" else 0]))
        return Tokens(parts, self._pad), cut

    def documents(self, texts: np.ndarray) -> tuple[Tokens, int]:
        """For a language model: each row's text, and the token that ends it."""
        rows = [_compact(ids + self._end) for ids in self._ids(texts[:, 0].tolist(), special=True)]
        cut = sum(len(ids) > self.max_length for ids in rows)
        return Tokens({"input_ids": [ids[: self.max_length] for ids in rows]}, self._pad), cut

    def passages(self, text: str) -> list[np.ndarray]:
        """A long text as rows of `max_length` tokens. Only the last may be shorter."""
        pieces = re.findall(r"(?s).{1,100000}\S*", text)  # a whole book would take much memory
        ids = np.fromiter(chain.from_iterable(self._ids(pieces, special=False)), np.int32)
        opening = _compact(self._opening(chat=False))  # as every prompt will have it
        step = max(self.max_length - len(opening), 1)
        starts = range(0, len(ids) - 1, step)
        return [np.concatenate([opening, ids[at : at + step]]) for at in starts]

    def dialogues(self, texts: np.ndarray) -> tuple[Tokens, int]:
        """A prompt and a response in each row. Each may keep at least half of the tokens."""
        asked = [*map(self._as_prompt, texts[:, 0])]
        # Together, as a tokenizer may give the start of a text other tokens than its middle.
        wholes = [*map(self._with_response, texts[:, 0], texts[:, 1], asked)]
        rows, given, cut, opening = [], [], 0, self._opening(chat=True)
        for alone, whole in zip(self._prompt_ids(asked), self._prompt_ids(wholes), strict=True):
            prompt = _common_start(alone, whole)
            response = whole[len(prompt) :]
            cut += len(whole) > self.max_length
            room = max(self.max_length - len(response), self.max_length // 2)
            given.append(len(prompt := _shortened(prompt, room, opening)))
            rows.append(_compact((prompt + response)[: self.max_length]))
        return Tokens({"input_ids": rows}, self._pad, given), cut

    def prompts(self, texts: Sequence[str], chat: bool, room: int) -> tuple[Tokens, int]:
        """For a model to go on from, by up to `room` tokens. A long one loses its start."""
        if (limit := self.tokenizer.model_max_length - room) < 1:
            raise InputError(f"the model takes {limit + room} tokens in all. Ask for fewer.")
        rows, opening = self._asked(texts, chat), self._opening(chat)
        kept = [_shortened(ids, limit, opening) or [self._pad] for ids in rows]
        return Tokens({"input_ids": kept}, self._pad), sum(len(ids) > limit for ids in rows)

    def template_continues(self) -> bool:
        """Whether a whole chat begins as its prompt does."""
        return self._chat("a", "b").startswith(self._as_prompt("a"))

    def _asked(self, texts: Sequence[str], chat: bool) -> list[list[int]]:
        if chat:
            return [*self._prompt_ids([*map(self._as_prompt, texts)])]
        return [*self._ids([*texts], special=True)]

    def _opening(self, chat: bool) -> list[int]:
        """The tokens before any text: a start token, or the head of the chat template."""
        return _common_start(*self._asked(["a", "the"], chat))

    @property
    def _pad(self) -> int:
        return int(self.tokenizer.pad_token_id)

    @property
    def _end(self) -> list[int]:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def _as_prompt(self, prompt: str) -> str:
        if not self.tokenizer.chat_template:
            return f"{prompt}\n"
        return self._templated([{"role": "user", "content": prompt}], add_generation_prompt=True)

    def _with_response(self, prompt: str, response: str, asked: str) -> str:
        """`asked`, and what follows it up to the mark that ends the turn."""
        if self.tokenizer.chat_template and (whole := self._chat(prompt, response)).startswith(
            asked
        ):
            return whole
        return asked + response + (self.tokenizer.eos_token or "")

    def _chat(self, prompt: str, response: str) -> str:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        return self._templated(turns)

    def _templated(self, turns: list[dict[str, str]], **options: bool) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except Exception as error:  # a template may raise anything
            raise InputError(f"model.id: its chat template fails ({cause_of(error)}).") from error

    def _prompt_ids(self, asked: list[str]) -> Iterator[list[int]]:
        return self._ids(asked, special=not self.tokenizer.chat_template)  # a template has them

    def _ids(self, texts: list[str], special: bool) -> Iterator[list[int]]:
        options = {"add_special_tokens": special, "verbose": False}
        found = (self.tokenizer(batch, **options)["input_ids"] for batch in _batches(texts))
        return chain.from_iterable(found)

    def _encoded(self, *columns: list[str], limit: int) -> dict[str, list[list[int]]]:
        options = {"truncation": True, "max_length": limit, "return_attention_mask": False}
        return dict(self.tokenizer(*columns, **options))


def _common_start(one: list[int], other: list[int]) -> list[int]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _shortened(prompt: list[int], room: int, opening: list[int]) -> list[int]:
    """The start of its text goes first. The opening stays, unless it takes much of the room."""
    if len(prompt) <= room:
        return prompt
    kept = opening if 2 * len(opening) <= room else []
    return kept + prompt[len(kept) - room :]


def _compact(ids: list[int]) -> np.ndarray:
    """A list takes ten times the memory."""
    return np.array(ids, np.int32)


def _batches(rows: Any) -> Iterator[Any]:
    return (rows[start : start + _BATCH_ROWS] for start in range(0, len(rows), _BATCH_ROWS))
