"""Graph matching under a real `flwr run`, whose nodes keep nothing but their clients' state."""

import shutil

import pytest
from kit import ROOT
from processes import call, quiet_environment

import fedlab


@pytest.mark.long
@pytest.mark.flower
def test_flower_finds_the_matches_of_the_local_engine(run, tmp_path):
    for name in ("fedlab", "clients", "server", "strategies", "experiments"):
        shutil.copytree(ROOT / name, tmp_path / "app" / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "app")
    changes = ["rounds=5", "trust_region.steps=4", "matching.generate.nodes=200"]
    config = f'experiment="graph-matching" set="{" ".join(changes)}" out="{tmp_path / "flower"}"'
    nodes = "num-supernodes=2 client-resources-num-cpus=1"
    with quiet_environment(tmp_path / "home") as environment:
        command = ["flwr", "run", tmp_path / "app", "--stream", "--run-config", config]
        command += ["--federation-config", nodes]
        output = call(*command, cwd=tmp_path, env=environment, timeout=900).stdout
    assert "Finished after 5 rounds" in output
    flower, local = fedlab.load(tmp_path / "flower"), run("graph-matching", *changes, workers=2)
    assert flower.history == local.history
    resumed = [fedlab.resume(results.folder, "rounds=7", quiet=True) for results in (flower, local)]
    assert len({(results.folder / "matches.csv").read_bytes() for results in resumed}) == 1
