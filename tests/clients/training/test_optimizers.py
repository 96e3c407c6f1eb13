import math

import pytest
import torch
from kit import SMALL, assert_same_models, federation, model_bytes, quadratic, weight

import fedlab

BOWL = federation([quadratic(1, 1)]) | {"rounds": 1}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSprop", {"alpha": 0.5}),
        ("adam", {"betas": [0.5, 0.6]}),
        ("LBFGS", {"max_iter": 2}),
        ("Adadelta", {}),
    ],
)
def test_any_torch_optimizer_takes_its_own_steps(run, name, options):
    w = torch.zeros(1, requires_grad=True)
    optimizer = getattr(torch.optim, name.replace("adam", "Adam"))([w], lr=0.1, **options)

    def loss():
        optimizer.zero_grad()
        (value := (w[0] - 1) ** 2 / 2).backward()
        return value

    for _ in range(3):
        optimizer.step(loss)
    results = run(BOWL, {"train": {"optimizer": name, "options": options, "steps": 3}})
    assert weight(results) == pytest.approx(w.item(), rel=1e-4)


@pytest.mark.parametrize("trainer", ["auto", "plain"])
def test_a_schedule_steps_once_a_round(run, trainer):
    train = {"schedule": "CosineAnnealingLR", "schedule_options": {"T_max": 4}, "trainer": trainer}
    rates = [0.1 * (1 + math.cos(math.pi * round / 4)) / 2 for round in range(4)]
    expected = 1 - math.prod(1 - rate for rate in rates)
    assert weight(run(BOWL, {"train": train}, "rounds=4")) == pytest.approx(expected)


def test_a_schedule_resumes(run):
    settings = SMALL, "train.schedule=step", "train.schedule_options={step_size=2, gamma=0.5}"
    resumed = fedlab.resume(run(*settings).folder, "rounds=6", quiet=True)
    assert model_bytes(resumed) == model_bytes(run(*settings, "rounds=6"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["train.schedule=CosineAnnealingLR"], "T_max"),
        (["train.schedule=StepRL"], "Did you mean 'StepLR'"),
        (["train.schedule=ReduceLROnPlateau", "train.schedule_options.factor=2"], "does not work"),
        (["train.optimizer=adam", "train.momentum=0.9"], "momentum"),
        (["train.optimizer=adam", "train.options.beta=0.9"], "beta"),
        (["train.optimizer=muon"], "does not fit this model"),
    ],
)
def test_what_pytorch_would_refuse_is_refused_before_training(run, changes, message):
    with pytest.raises(fedlab.InputError, match=message):
        run(SMALL, *changes)


@pytest.mark.parametrize(
    "change", ["seed=0", "train.trainer=plain", "strategy.name=scaffold", "model.name=cnn"]
)
def test_bf16_is_close_to_float32_and_keeps_float32_weights(run, change):
    full, half = (
        run("supervised", "rounds=1", change, f"train.precision={p}") for p in ("float32", "bf16")
    )
    assert model_bytes(full) != model_bytes(half)
    assert_same_models(full, half, tolerance=3e-3)


@pytest.mark.parametrize(
    ("precision", "instructions", "warnings"),
    [
        ("bf16", {"avx512_f": True, "avx512_bf16": False}, 1),
        ("bf16", {"avx512_f": True, "avx512_bf16": True}, 0),
        ("bf16", {"neon": True, "bf16": True}, 0),
        ("float32", {"avx2": True}, 0),
    ],
)
def test_bf16_warns_once_on_a_cpu_that_emulates_it(
    run, monkeypatch, precision, instructions, warnings
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: instructions, raising=False)
    results = run(BOWL, "device=cpu", f"train.precision={precision}", workers=2)
    notes = results.summary["notes"]
    assert sum(note.startswith("Warning: this CPU has no bfloat16") for note in notes) == warnings


@pytest.mark.parametrize("has_bf16", [False, True])
def test_bf16_warns_under_a_pytorch_that_lists_no_capabilities(run, monkeypatch, has_bf16):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    notes = run(BOWL, "device=cpu", "train.precision=bf16").summary["notes"]
    assert any("bfloat16" in note for note in notes) != has_bf16


@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_a_kept_optimizer_goes_on_across_rounds_and_a_resume(run, name, options):
    w = torch.zeros(1, requires_grad=True)
    optimizer = getattr(torch.optim, name)([w], lr=0.1, **options)
    for _ in range(6):
        w.grad = w.detach() - 1
        optimizer.step()
    train = {"optimizer": name, "keep_optimizer": True, **options}
    started = run(BOWL, {"train": train, "rounds": 3})
    resumed = fedlab.resume(started.folder, "rounds=6", quiet=True)
    assert weight(resumed) == pytest.approx(w.item(), abs=1e-6)
