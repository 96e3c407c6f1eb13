"""Pretrained models in folders, but tiny and with random weights, and texts for them."""

import csv
import json
import random
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from fedlab.base.extras import hf_library

GOOD, BAD = ["good", "great", "fine", "lovely"], ["bad", "awful", "poor", "dull"]
PLAIN = ["the", "film", "book", "was", "is", "very", "a", "and", "it", "day", "yes", "no"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[END]", "[USER]", "[BOT]"]
TEMPLATE = (
    "{% for m in messages %}{{ '[USER]' if m.role == 'user' else '[BOT]' }} {{ m.content }} [END] "
    "{% endfor %}{% if add_generation_prompt %}[BOT]{% endif %}"
)

_home = TemporaryDirectory()


@cache
def tiny(kind, seed=0, dropout=0.0, layers=2):
    """The folder of a bert, gpt2, llama (with a chat template), vit or timm model."""
    folder = Path(_home.name) / f"{kind}-{seed}-{dropout}-{layers}"
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        if kind == "timm":
            _save_timm(folder)
        else:
            _save_transformer(kind, folder, dropout, layers)
    return str(folder)


def reviews(count=120, seed=0):
    """Rows of a text and its mood, which one of its words gives away."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        words = [*rng.choices(PLAIN, k=rng.randint(1, 7)), rng.choice([BAD, GOOD][number % 2])]
        rng.shuffle(words)
        rows.append({"text": " ".join(words), "mood": ["sad", "glad"][number % 2]})
    return rows


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0]])
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def text_experiment(folder, kind="bert", **changes):
    """Three clients classify the reviews, with LoRA. `changes` has dotted keys."""
    return {
        "rounds": 2,
        "data.path": write_csv(folder / "reviews.csv", reviews()),
        "data.text": "text",
        "data.label": "mood",
        "clients.count": 3,
        "model.name": "hf",
        "model.id": tiny(kind),
        "adapter.name": "lora",
        "train.optimizer": "adamw",
        "train.lr": 0.02,
        "train.batch_size": 16,
    } | changes


def _save_transformer(kind, folder, dropout, layers):
    lib = hf_library("transformers")
    words = len(SPECIAL + GOOD + BAD + PLAIN)
    sizes = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.2}
    text = {"vocab_size": words, "max_position_embeddings": 64}
    ends = {"bos_token_id": 4, "eos_token_id": 4}
    if kind == "bert":
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        model = lib.BertModel(lib.BertConfig(intermediate_size=32, **sizes, **text, **rates))
    elif kind == "gpt2":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        model = lib.GPT2LMHeadModel(lib.GPT2Config(**sizes, **text, **ends, **rates))
    elif kind == "llama":
        model = lib.LlamaForCausalLM(lib.LlamaConfig(intermediate_size=32, **sizes, **text, **ends))
    else:
        config = lib.ViTConfig(intermediate_size=32, image_size=16, patch_size=4, **sizes)
        model = lib.ViTModel(config, add_pooling_layer=False)
    lib.logging.disable_progress_bar()
    model.save_pretrained(folder)
    if kind == "vit":
        lib.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        _tokenizer(lib, kind).save_pretrained(folder)


def _tokenizer(lib, kind):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: place for place, word in enumerate(SPECIAL + GOOD + BAD + PLAIN)}
    inner = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if kind != "bert":
        tokenizer = lib.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="[END]")
        tokenizer.chat_template = TEMPLATE if kind == "llama" else None
        return tokenizer
    inner.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return lib.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", model_input_names=names
    )


def _save_timm(folder):
    model = hf_library("timm").create_model("test_resnet", num_classes=5, zero_init_last=False)
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.875, "interpolation": "bicubic"}
    settings |= {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3], "classifier": "fc"}
    for _ in range(20):  # so that BatchNorm has statistics of its own
        model(torch.randn(8, 3, 32, 32))
    folder.mkdir()
    config = {"architecture": "test_resnet", "num_classes": 5, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
