"""What peft and Transformers load, against `fedlab predict`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from exports import (
    about,
    export,
    follow_readme,
    other_base,
    patients,
    scores,
    snippet_of,
    write_images,
)
from numpy.testing import assert_allclose
from PIL import Image
from processes import call
from safetensors.torch import load_file
from tiny_models import reviews, text_experiment, tiny, write_csv

import fedlab
from fedlab import InputError
from fedlab.base.extras import hf_library
from fedlab.models.pretrained import hub

peft, transformers = hf_library("peft"), hf_library("transformers")
Classifier = transformers.AutoModelForSequenceClassification

TEXTS = ["a good film", "the book was very dull and it is a poor day", "no"]
long = pytest.mark.long


@pytest.fixture
def tune(run, tmp_path):
    """Three moods, a price, and texts that are cut to 8 tokens."""
    rows = [
        row | {"mood": row["mood"] if at % 5 else "bored", "price": 300.5 + len(row["text"])}
        for at, row in enumerate(reviews(40))
    ]
    rows = [row | {"title": other["text"]} for row, other in zip(rows, rows[::-1], strict=True)]
    quick = {"rounds": 1, "clients.count": 2, "train.batch_size": 8, "data.max_length": 8}
    quick["data.path"] = write_csv(tmp_path / "moods.csv", rows)

    def tune(kind="bert", changes=None):
        is_tiny = kind in ("bert", "gpt2", "llama")
        base = {"model.id": tiny(kind) if is_tiny else other_base(kind, tmp_path / kind)}
        settings = text_experiment(tmp_path) | quick | base | (changes or {})
        return run({key: value for key, value in settings.items() if value is not None})

    return tune


def by_readme(folder, rows=TEXTS):
    predict = follow_readme(folder)["predict"]
    return [[*predict(row).values()] for row in rows]


@torch.no_grad()
def in_one_batch(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    return model(**batch).logits.softmax(1)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        pytest.param("gpt2", {"adapter.alpha": 32}, marks=long),
        ("distilbert", {"adapter.name": "pissa", "adapter.rank": 2, "adapter.alpha": 4}),
        pytest.param("no-pooler", {"adapter.name": "head"}, marks=long),
        pytest.param("roberta", {"adapter.aggregate": "ffa"}, marks=long),
        pytest.param("bert", {"adapter.name": "pissa", "adapter.aggregate": "ffa"}, marks=long),
        pytest.param("bert", {"adapter.aggregate": "svd", "adapter.ranks": [2, 8]}, marks=long),
        pytest.param("bert", {"adapter.name": "head", "adapter.head": ["layer.0"]}, marks=long),
        pytest.param("llama", {"adapter.targets": "all-linear"}, marks=long),
        pytest.param("five-labels", {}, marks=long),
        pytest.param("bfloat16", {}, marks=long),
    ],
)
def test_an_adapter_loads_in_every_way_and_merges(tune, kind, changes):
    results = tune(kind, changes)
    expected, (folder, _) = scores(results, TEXTS), export(results)
    assert_allclose(by_readme(folder), expected, atol=1e-5)
    facts = about(folder)
    options = facts["options"] | {"id2label": dict(enumerate(facts["outputs"]))}
    base = Classifier.from_pretrained(facts["base"]["id"], **options)
    assert np.abs(in_one_batch(base, folder).numpy() - expected).max() > 1e-2
    merged, _ = export(results, "merged", merge=True)
    for model in (
        peft.PeftModel.from_pretrained(base, folder),
        Classifier.from_pretrained(folder, **options),
        Classifier.from_pretrained(merged),
    ):
        assert model.config.id2label == {0: "bored", 1: "glad", 2: "sad"}
        assert_allclose(in_one_batch(model, folder), expected, atol=1e-5)


@long
def test_two_labels_need_no_options_and_a_hub_name_keeps_its_commit(run, tmp_path, monkeypatch):
    snapshot = Path(shutil.copytree(tiny("bert"), tmp_path / ("c0ffee" * 6)))
    results = run(text_experiment(tmp_path, rounds=1, **{"model.id": str(snapshot)}))
    folder, notes = export(results)
    for kind in (peft.AutoPeftModelForSequenceClassification, Classifier):
        found = in_one_batch(kind.from_pretrained(folder), folder)
        assert_allclose(found, scores(results, TEXTS), atol=1e-5)
    assert "a folder on this machine" in notes

    monkeypatch.setattr(hub, "_downloaded", lambda id, revision: snapshot)
    config = results.folder / "config.toml"
    config.write_text(config.read_text().replace(str(snapshot), "some/bert"))
    folder, notes = export(results, "named")
    saved = peft.PeftConfig.from_pretrained(folder)
    assert (saved.base_model_name_or_path, saved.revision) == ("some/bert", snapshot.name)
    assert about(folder)["options"]["revision"] == snapshot.name and not notes


@long
def test_a_whole_model_is_plain_and_serves_a_pipeline(tune):
    results = tune("gpt2", {"adapter.name": None})
    folder, notes = export(results)
    classify = transformers.pipeline("text-classification", str(folder), device="cpu")
    found = classify(TEXTS, truncation=True, batch_size=3)
    expected = scores(results, TEXTS)
    assert [one["label"] for one in found] == [
        about(folder)["outputs"][i] for i in expected.argmax(1)
    ]
    assert_allclose([one["score"] for one in found], expected.max(1), atol=1e-5)
    assert classify.model.config.use_cache and not notes

    folder, _ = export(tune(), "merged", merge=True)
    plain = Classifier.from_pretrained(tiny("bert"), num_labels=3)
    assert load_file(folder / "model.safetensors").keys() == plain.state_dict().keys()
    assert json.loads((folder / "config.json").read_text()).keys() <= plain.config.to_dict().keys()
    assert not [*folder.glob("adapter*")]
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


@pytest.mark.parametrize("merge", [False, pytest.param(True, marks=long)])
@pytest.mark.parametrize("kind", ["roberta", pytest.param("gpt2", marks=long)])
def test_a_regression_is_folded_into_a_head_that_has_a_bias(tune, kind, merge):
    results = tune(kind, {"data.label": "price", "data.task": "regression"})
    folder, notes = export(results, merge=merge)
    assert_allclose(by_readme(folder), scores(results, TEXTS), atol=1e-3)
    readme = (folder / "README.md").read_text()
    assert ("standardized" in notes) == ("standardized" in readme) == (kind == "gpt2")
    assert ("target_mean" in snippet_of(folder)) == (kind == "gpt2")


@long
def test_pairs_of_texts(tune):
    results = tune("bert", {"data.text": ["title", "text"]})
    predict = follow_readme(export(results)[0])["predict"]
    assert_allclose([[*predict(*TEXTS[:2]).values()]], scores(results, [TEXTS[:2]]), atol=1e-5)


DIALOGUE = {"data.text": None, "data.prompt": "title", "data.response": "text"}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", DIALOGUE),
        pytest.param("gpt2", DIALOGUE, marks=long),
        pytest.param("gpt2", {"data.task": "causal-lm", "adapter.head": ["lm_head"]}, marks=long),
    ],
)
@pytest.mark.filterwarnings("ignore:.*were cut at")
def test_a_language_model_writes_the_same(tune, kind, changes):
    results = tune(kind, changes | {"data.label": None, "data.max_length": 24})
    expected = fedlab.predict(results.folder, TEXTS, max_new_tokens=5).prediction.tolist()
    ids = torch.arange(7, 20)[None]
    logits = results.model().module(ids).logits
    assert any(expected)
    for merge in (False, True):
        folder, _ = export(results, f"merge-{merge}", merge=merge)
        names = follow_readme(folder)
        assert names["tokenizer"].model_max_length == 64
        assert [names["predict"](text, 5) for text in TEXTS] == expected
        for model in (names["model"], transformers.AutoModelForCausalLM.from_pretrained(folder)):
            assert torch.allclose(model(input_ids=ids).logits, logits, atol=1e-4)
            assert model.config.use_cache


@long
@pytest.mark.parametrize(("mode", "adapter"), [("L", "lora"), ("RGB", "head")])
def test_images(run, tmp_path, mode, adapter):
    files = write_images(tmp_path / "images", mode)
    settings = {"rounds": 1, "data.path": str(tmp_path / "images"), "clients.count": 2}
    results = run(settings | {"model.name": "hf", "model.id": tiny("vit"), "adapter.name": adapter})
    Image.open(files[0]).convert("RGB").resize((30, 17)).save(files[0])
    expected = scores(results, tmp_path / "images")[:3]
    for merge in (False, True):
        folder, _ = export(results, f"merge-{merge}", merge=merge)
        assert_allclose(by_readme(folder, map(Image.open, files[:3])), expected, atol=1e-5)


@long
def test_a_personal_adapter(tune):
    results = tune("bert", {"strategy.name": "local"})
    own, other = (scores(results, TEXTS, client=client) for client in (1, 0))
    found = by_readme(export(results, client=1)[0])
    assert np.abs(found - own).max() < 1e-5 < 1e-2 < np.abs(found - other).max()


@long
def test_an_adapter_on_a_base_of_ones_own_must_be_merged(tune, tmp_path):
    results = tune("bert", {"model.weights": str(tune("bert", {"adapter.name": None}).folder)})
    with pytest.raises(InputError, match=r"model\.weights.*--merge"):
        export(results)
    assert not (tmp_path / "exported").exists()
    assert_allclose(by_readme(export(results, merge=True)[0]), scores(results, TEXTS), atol=1e-5)


def test_a_model_that_would_load_differently_is_refused(tune, tmp_path):
    results = tune("bert", {"model.prune_blocks": 0.5})
    with pytest.raises(InputError, match="would not give the run's outputs"):
        export(results, merge=True)
    assert not (tmp_path / "exported").exists()
    found = by_readme(export(results, prune_blocks=0)[0])
    assert_allclose(found, scores(results, TEXTS, prune_blocks=0), atol=1e-5)


READER = """
import json, os, sys
import pandas as pd
from PIL import Image

sys.modules["fedlab"] = None
try:
    import torchvision
except (ImportError, RuntimeError):  # PyPI's fails beside a CPU build of PyTorch
    sys.modules["torchvision"] = None
found = []
for folder, code, expression in json.load(sys.stdin):
    os.chdir(folder)
    exec(code, names := {"Image": Image, "pd": pd})
    found.append(eval(expression, names))
print(json.dumps(found))
"""


@long
@pytest.mark.filterwarnings("ignore:.*were cut at")
def test_every_kind_of_export_works_without_fedlab(run, tune, tmp_path):
    patients().to_csv(table := tmp_path / "patients.csv", index=False)
    image = str(write_images(tmp_path / "images")[0])
    on_images = {"rounds": 1, "data.path": str(tmp_path / "images"), "clients.count": 2}
    on_images |= {"adapter.name": "lora"}
    text, chat = tune("gpt2"), tune("llama", DIALOGUE | {"data.label": None})
    vit = run(on_images | {"model.name": "hf", "model.id": tiny("vit")})
    timm = run(on_images | {"model.name": "timm", "model.id": tiny("timm")})
    mlp = run({"rounds": 1, "data.path": str(table), "data.label": "outcome", "clients.count": 2})
    pixels = np.asarray(Image.open(image)).transpose(2, 0, 1).tolist()
    answer = fedlab.predict(chat.folder, TEXTS[:1], max_new_tokens=5).prediction[0]
    cases = [
        (mlp, f"predict(pd.read_csv({str(table)!r})).values.tolist()", scores(mlp, table)),
        (timm, f"predict(torch.tensor([{pixels}])).tolist()", scores(timm, image)),
        *[(text, f"[[*predict({TEXTS[1]!r}).values()]]", scores(text, TEXTS[1:2]))] * 2,
        *[(vit, f"[[*predict(Image.open({image!r})).values()]]", scores(vit, image))] * 2,
        *[(chat, f"predict({TEXTS[0]!r}, 5)", answer)] * 2,
    ]
    jobs = []
    for number, (results, expression, _) in enumerate(cases):
        folder, _ = export(results, f"export{number}", merge=number % 2 == 1)
        jobs.append((str(folder), snippet_of(folder), expression))
    done = call(sys.executable, "-I", "-c", READER, input=json.dumps(jobs))
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout.splitlines()[-1])
    assert answers[-2:] == [answer, answer]
    for found, (_, _, expected) in zip(answers[:-2], cases, strict=False):
        assert_allclose(found, expected, atol=1e-5)
