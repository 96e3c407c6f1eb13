"""Graph matching under a real `flwr run`, whose nodes keep nothing but their clients' state."""

import shutil

import pytest
from kit import ROOT
from processes import call, quiet_environment

import fedlab


@pytest.mark.long
@pytest.mark.flower
@pytest.mark.parametrize(("mode", "rounds", "nodes"), [("refined", 5, 200), ("secure", 2, 40)])
def test_flower_finds_the_matches_of_the_local_engine(run, tmp_path, mode, rounds, nodes):
    for name in ("fedlab", "clients", "server", "strategies", "experiments"):
        shutil.copytree(ROOT / name, tmp_path / "app" / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "app")
    changes = [f"matching.mode={mode}", f"rounds={rounds}", f"matching.generate.nodes={nodes}"]
    changes.append("trust_region.steps=4")
    config = f'experiment="graph-matching" set="{" ".join(changes)}" out="{tmp_path / "flower"}"'
    federation = "num-supernodes=2 client-resources-num-cpus=1"
    with quiet_environment(tmp_path / "home") as environment:
        command = ["flwr", "run", tmp_path / "app", "--stream", "--run-config", config]
        command += ["--federation-config", federation]
        output = call(*command, cwd=tmp_path, env=environment, timeout=900).stdout
    assert f"Finished after {rounds} rounds" in output
    flower, local = fedlab.load(tmp_path / "flower"), run("graph-matching", *changes, workers=2)
    assert flower.history == local.history
    resumed = [fedlab.resume(results.folder, "rounds=7", quiet=True) for results in (flower, local)]
    assert len({(results.folder / "matches.csv").read_bytes() for results in resumed}) == 1
