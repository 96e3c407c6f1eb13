"""From texts to padded batches."""

import numpy as np
import pytest
from tiny_models import tiny

from fedlab.base.extras import hf_library
from fedlab.data.text.encoder import TextEncoder
from fedlab.data.text.tokens import Tokens


def encoder(kind, length):
    tokenizer = hf_library("transformers").AutoTokenizer.from_pretrained(tiny(kind))
    tokenizer.pad_token, tokenizer.model_max_length = "[PAD]", 64
    return TextEncoder(tokenizer, length)


def test_a_batch_is_padded_to_its_own_longest_row():
    tokens = Tokens({"input_ids": [[1], [2, 3], [4, 5, 6, 7]]}, pad=9)
    batch = tokens[index := np.array([1, 0])]
    assert batch["input_ids"].tolist() == [[2, 3], [1, 9]]
    assert batch["attention_mask"].tolist() == [[1, 1], [1, 0]]
    assert tokens.next_tokens(index, batch).tolist() == [[3, -100], [-100, -100]]
    assert tokens.padded(index, left=True)["input_ids"].tolist() == [[2, 3], [9, 1]]
    assert [block.tolist() for block in tokens.blocks(np.arange(3), 2)] == [[2, 1], [0]]


@pytest.mark.parametrize(
    ("prompt", "response", "whole", "scored"),
    [
        ("a", "yes", "[USER] a [END] [BOT] yes [END]", "yes [END]"),
        ("the film was very good", "no", "[USER] very good [END] [BOT] no [END]", "no [END]"),
        ("a day", "it is a very good book", "[USER] [END] [BOT] it is a very", "it is a very"),
    ],
)
def test_a_long_dialogue_keeps_some_of_its_response(prompt, response, whole, scored):
    own, index = encoder("llama", 7), np.array([0])
    tokens, cut = own.dialogues(np.array([[prompt, response]], object))
    targets = tokens.next_tokens(index, batch := tokens[index])
    assert own.tokenizer.decode(batch["input_ids"][0]) == whole and cut == (prompt != "a")
    assert own.tokenizer.decode(targets[targets >= 0]) == scored


def test_a_response_has_the_tokens_that_it_has_after_its_prompt():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    letters = {letter: place for place, letter in enumerate(["<s>", "</s>", *"▁\natheYo"])}
    inner = Tokenizer(models.BPE(letters, []))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")  # as Llama 2's
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    marks = {"eos_token": "</s>", "pad_token": "</s>", "model_max_length": 64}
    tokenizer = hf_library("transformers").PreTrainedTokenizerFast(tokenizer_object=inner, **marks)
    own, index = TextEncoder(tokenizer, 8), np.array([0])
    tokens = own.dialogues(np.array([["a", "Yo"]], object))[0]
    assert tokens[index]["input_ids"][0].tolist() == tokenizer("a\nYo</s>")["input_ids"]
    assert [passage[0] for passage in own.passages("the" * 6)] == [0, 0, 0]


def test_passages_hold_every_token_of_a_long_text():
    own, text = encoder("gpt2", 50), "the film was very good " * 10_000
    expected = own.tokenizer(text, verbose=False)["input_ids"]
    assert np.concatenate(own.passages(text)).tolist() == expected
