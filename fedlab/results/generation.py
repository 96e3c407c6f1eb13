"""What a fine-tuned language model writes after prompts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fedlab.core import InputError, Schema
from fedlab.data.text.new_texts import read_texts
from fedlab.data.text.source import TextSource

BLOCK_ROWS = 16


@torch.no_grad()
def continuations(
    module: Any,
    rows: Any,
    schema: Schema,
    source: TextSource,
    most: int,
    warn: Callable[[str], None],
) -> np.ndarray:
    """Each token is the likeliest one, so the same prompt always gets the same text."""
    if most < 1:
        raise InputError(f"max_new_tokens must be at least 1, but is {most}.")
    source.require_tokenizer(schema)
    texts = read_texts(rows, schema, source, warn).arrays
    assert texts is not None
    tokens, cut = source.encoder.prompts(texts[:, 0].tolist(), source.is_dialogue, most)
    if cut:
        warn(f"{cut:,} of {len(texts):,} prompts lose their start, to leave room for the answer.")
    tokenizer, written, unfinished = source.encoder.tokenizer, np.empty(len(texts), object), 0
    ends = {tokenizer.eos_token_id, *np.ravel(module.generation_config.eos_token_id)} - {None}
    for block in tokens.blocks(np.arange(len(texts)), BLOCK_ROWS):
        batch = tokens.padded(block, left=True)
        new = module.generate(
            **batch,
            max_new_tokens=most,
            do_sample=False,
            use_cache=True,
            eos_token_id=[*map(int, ends)] or None,
            pad_token_id=tokenizer.pad_token_id,
        )[:, batch["input_ids"].shape[1] :]
        unfinished += sum(ends.isdisjoint(row) for row in new.tolist())
        written[block] = tokenizer.batch_decode(new, skip_special_tokens=True)
    if unfinished and source.is_dialogue:
        warn(
            f"{unfinished:,} of {len(texts):,} answers were cut at {most} tokens (max_new_tokens)."
        )
    return written
