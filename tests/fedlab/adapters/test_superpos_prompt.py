import copy

import numpy as np
import pytest
import torch
from exports import export, follow_readme, other_base, scores
from numpy.testing import assert_allclose
from tiny_models import text_experiment, tiny

import fedlab
from fedlab.adapters.superpos_prompt import SuperPosPrompt
from fedlab.base.extras import hf_library
from fedlab.core import InputError, Schema, Strategy
from fedlab.core.network import Network
from fedlab.data.text.tokens import Tokens
from fedlab.models.pretrained.hf import HuggingFace

LM, FEDAVG = "causal-lm", Strategy.model_validate({})
ROWS = [[2, 9, 12, 3, 15, 3], [2, 7, 3], [2, 20, 8, 3]]
TYPES = [[0, 0, 0, 0, 1, 1], [0, 0, 0], [0, 0, 0, 1]]
PROMPT = {"adapter.name": "superpos-prompt", "adapter.tokens": 4, "rounds": 1}


def built(kind, task="classification", dropout=0.0, moved=True, **settings):
    """The adapter, the network under it, and the same model without it."""
    model = HuggingFace(name="hf", id=tiny(kind, dropout=dropout))
    schema = Schema(task, [] if task == LM else ["a", "b"], (), text=["text"])
    adapter = SuperPosPrompt(**{"name": "superpos-prompt", "tokens": 3, "superposed": 5} | settings)
    network = Network(model, schema, FEDAVG, 0, adapter)
    torch.manual_seed(0)
    for tensor in network.module.soft_prompt.parameters():
        if moved and tensor.requires_grad:
            tensor.data += 0.3 * torch.randn_like(tensor)
    network.module.eval()
    return adapter, network, Network(model, schema, FEDAVG, 0).module.eval()


def batch_of(kind, base, left=False):
    parts = {"input_ids": ROWS} | ({"token_type_ids": TYPES} if kind == "bert" else {})
    return Tokens(parts, base.config.pad_token_id).padded(np.arange(3), left)


def by_hand(base, prompt, ids, types=None):
    """The logits for one row without padding, from the paper's formula."""
    embed, count = base.get_input_embeddings(), len(prompt.weights)
    sums = [(prompt.embeddings + prompt.changes[i]).T @ prompt.weights[i] for i in range(count)]
    first = [embed.weight[2]] if types else []  # [CLS]
    vectors = torch.stack([*first, *sums, *embed(torch.tensor(ids))])[None]
    more = {"token_type_ids": torch.tensor([[0] * (count + 1) + types])} if types else {}
    return base(inputs_embeds=vectors, **more).logits[0]


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_a_padded_batch_is_classified_as_each_text_after_the_prompt(kind):
    _, network, base = built(kind)
    found = network(batch_of(kind, base)).logits
    for logits, ids, types in zip(found, ROWS, TYPES, strict=True):
        expected = by_hand(base, network.module.soft_prompt, ids, types if kind == "bert" else None)
        torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_language_models_logits_line_up_with_its_tokens(kind, left):
    _, network, base = built(kind, LM)
    batch = batch_of(kind, base, left)
    if left:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    found = network(batch).logits
    for logits, real, ids in zip(found, batch["attention_mask"].bool(), ROWS, strict=True):
        torch.testing.assert_close(logits[real], by_hand(base, network.module.soft_prompt, ids)[3:])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_generating_with_left_padding_and_the_cache_equals_a_plain_loop(kind):
    _, network, base = built(kind, LM)
    options = {"max_new_tokens": 6, "do_sample": False, "use_cache": True, "eos_token_id": None}
    found = network.module.generate(**batch_of(kind, base, left=True), **options)
    for written, row in zip(found.tolist(), ROWS, strict=True):
        ids = [*row]
        for _ in range(6):
            ids.append(int(by_hand(base, network.module.soft_prompt, ids)[-1].argmax()))
        assert written[-len(ids) :] == ids
    assert network(batch_of(kind, base)).logits.shape[1] == 6


def test_both_forms_start_from_the_same_distinct_words():
    _, summed, base = built("gpt2", moved=False)
    plain = built("gpt2", moved=False, superposed=0)[1]
    assert torch.equal(summed.module.soft_prompt(), plain.module.soft_prompt())
    drawn, words = summed.module.soft_prompt.embeddings, base.get_input_embeddings().weight
    assert (drawn[:, None] == words).all(-1).any(0).sum() == 5


@pytest.mark.parametrize(("superposed", "names"), [(5, ["changes", "weights"]), (0, ["vectors"])])
def test_only_the_prompt_is_sent_and_all_of_it_learns(superposed, names):
    _, network, base = built("gpt2", LM, superposed=superposed)
    assert network.shared == [f"soft_prompt.{name}" for name in names]
    batch = batch_of("gpt2", base)
    network(batch | {"labels": batch["input_ids"]}).loss.backward()
    assert all(tensor.grad.all() for tensor in network.live().values())


@pytest.mark.parametrize("drops", [False, True])
def test_the_frozen_model_has_no_dropout_unless_asked(drops):
    _, network, base = built("bert", dropout=0.3, base_dropout=drops)
    network.module.train()
    one, other = (network(batch_of("bert", base)).logits for _ in range(2))
    assert torch.equal(one, other) != drops


def test_a_copy_has_a_prompt_of_its_own():
    _, network, base = built("gpt2", LM)
    batch, other = batch_of("gpt2", base), copy.deepcopy(network.module)
    before = other(**batch).logits
    network.load({})
    assert torch.equal(other(**batch).logits, before)
    assert not torch.allclose(network(batch).logits, before)


@pytest.mark.parametrize(("kind", "task"), [("bert", "classification"), ("llama", LM)])
def test_peft_gives_the_same_outputs(kind, task):
    adapter, network, base = built(kind, task)
    peft, (config, tensors) = hf_library("peft"), adapter.as_peft(network.module, {})
    batch, loaded = batch_of(kind, base), peft.get_peft_model(base, config)
    peft.set_peft_model_state_dict(loaded, peft.get_peft_model_state_dict(loaded) | tensors)
    theirs = loaded.eval()(**batch).logits
    torch.testing.assert_close(theirs[:, 3:] if task == LM else theirs, network(batch).logits)


@pytest.mark.parametrize(
    "kind", ["gpt2", *(pytest.param(k, marks=pytest.mark.long) for k in ("roberta", "no-pooler"))]
)
def test_an_exported_classifier_gives_the_runs_predictions(run, tmp_path, kind):
    base = tiny(kind) if kind == "gpt2" else other_base(kind, tmp_path / kind)
    results = run("supervised", text_experiment(tmp_path) | PROMPT | {"model.id": base})
    (folder, notes), texts = export(results), ["it was a very good day", "dull"]
    predict = follow_readme(folder)["predict"]
    assert_allclose([[*predict(text).values()] for text in texts], scores(results, texts), 1e-4)
    assert ("one text at a time" in notes) == (kind == "gpt2")
    with pytest.raises(InputError, match="Leave --merge out"):
        export(results, "merged", merge=True)


@pytest.mark.long
def test_an_exported_language_model_writes_the_same(run, tmp_path):
    settings = text_experiment(tmp_path, "llama") | PROMPT | {"data.task": LM}
    del settings["data.label"]
    results, texts = run("supervised", settings), ["it was a very good", "the"]
    expected = fedlab.predict(results.folder, texts, max_new_tokens=5).prediction.tolist()
    predict = follow_readme(export(results)[0])["predict"]
    assert any(expected) and [predict(text, 5) for text in texts] == expected


@pytest.mark.parametrize("kind", [pytest.param("bert", marks=pytest.mark.long), "gpt2"])
def test_long_texts_leave_room_for_the_prompt(run, tmp_path, kind):
    settings, long = text_experiment(tmp_path, kind) | PROMPT, "very " * 90
    with (tmp_path / "reviews.csv").open("a") as file:
        file.write(f"{long},sad\n" * 8)
    if kind == "gpt2":
        settings["data.task"] = LM
        del settings["data.label"]
    notes = " ".join(run("supervised", settings).summary["notes"])
    assert f"to {59 if kind == 'bert' else 60} tokens" in notes
    with pytest.warns(UserWarning, match="Cut 1 of|lose their start"):
        assert len(fedlab.predict(tmp_path / "run0", [long, "good"], max_new_tokens=9)) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.max_length": 60}, "the prompt takes 5 of them .* Set it to 59 or less"),
        ({"adapter.tokens": 60}, "adapter.tokens: .* too few for text"),
    ],
)
def test_a_prompt_that_does_not_fit_is_refused_before_training(run, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run("supervised", text_experiment(tmp_path) | PROMPT | changes)


def test_a_model_without_text_is_refused(run):
    with pytest.raises(InputError, match="superpos-prompt needs text"):
        run("supervised", PROMPT)
