"""Uses an exported folder as its reader would, and makes runs to export."""

import contextlib
import io
import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from tiny_models import tiny

import fedlab
from fedlab.base.extras import hf_library


def export(results, name="exported", **options):
    """The new folder, and the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        folder = fedlab.export(results.folder, results.folder.with_name(name), **options)
    return folder, " ".join(str(one.message) for one in caught)


def snippet_of(folder):
    text = (folder / "README.md").read_text("utf-8")
    return re.search(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]


def follow_readme(folder):
    """The names that its program defines."""
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        exec(snippet_of(folder), names := {})
    return names


def about(folder):
    return json.loads((folder / "export.json").read_text())


def scores(results, rows, **options):
    """What `fedlab predict` gives: probabilities, or a regression's targets."""
    with warnings.catch_warnings(action="ignore"):
        frame = fedlab.predict(results.folder, rows, **options)
    return frame.drop(columns="prediction", errors="ignore").to_numpy(float)


def patients(count=90):
    """Numbers, dates, and categories of one, two and three values, with gaps in all."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "ward": rng.choice(["a", "b", "c"], count),
            "age": rng.normal(60, 15, count).round(1),
            "sex": rng.choice(["f", "m"], count),
            "seen": (np.datetime64("2024-01-01") + rng.integers(0, 9, count)).astype(str),
            "smokes": ["yes"] * count,
            "blood": rng.choice(["0", "A", "B", "AB"], count),
        }
    )
    outcome = np.where(frame.age > 60, "ill", np.where(frame.sex == "f", "well", "weak"))
    cost = 5000 + 40 * frame.age
    return frame.mask(rng.random(frame.shape) < 0.15).assign(outcome=outcome, cost=cost)


def write_images(folder, mode="RGB", size=(12, 10)):
    """Three classes of eight images. Returns the files in the order of `fedlab predict`."""
    rng = np.random.default_rng(0)
    for number in range(24):
        (own := folder / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 90, (*size[::-1], 3)) + 80 * (number % 3)
        Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(own / f"{number:02}.png")
    return sorted(folder.glob("*/*.png"))


def other_base(kind, folder):
    """A tiny model with the tokenizer of the tiny BERT, but with another kind of head."""
    lib = hf_library("transformers")
    sizes = {"vocab_size": 32, "max_position_embeddings": 64, "initializer_range": 0.2}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    wide = sizes | {"intermediate_size": 32}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "distilbert":
            model = lib.DistilBertModel(lib.DistilBertConfig(hidden_dim=32, **sizes))
        elif kind == "roberta":
            model = lib.RobertaModel(lib.RobertaConfig(pad_token_id=0, **wide))
        elif kind == "no-pooler":
            model = lib.BertModel(lib.BertConfig(**wide), add_pooling_layer=False)
        elif kind == "five-labels":
            model = lib.BertForSequenceClassification(lib.BertConfig(num_labels=5, **wide))
        elif kind == "bfloat16":
            model = lib.BertModel(lib.BertConfig(**wide)).bfloat16()
    model.save_pretrained(folder)
    for file in Path(tiny("bert")).glob("tokenizer*"):
        shutil.copy(file, folder)
    return str(folder)
