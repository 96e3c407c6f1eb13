"""Under `flwr run`, a project's code comes from its bundle, whatever else is on the import path."""

import sys

import pytest
from processes import call, quiet_environment

import fedlab
from fedlab.cli.project import write_project
from fedlab.plugins import registry
from fedlab.protocol.config import in_bundle, load_experiment


def write(folder, width):
    (folder / "myapp").mkdir(parents=True)
    (folder / "pyproject.toml").touch()
    (folder / "myapp/__init__.py").touch()
    (folder / "myapp/sizes.py").write_text(f"WIDTH = {width}\n")
    net = "import torch\nfrom myapp.sizes import WIDTH\nnet = lambda: torch.nn.Linear(WIDTH, 10)\n"
    for name in ("myapp/task.py", "alone.py"):
        (folder / name).write_text(net)
    (folder / "e.toml").write_text("rounds = 1\n")
    return folder


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """As in one of Flower's workers, whose current folder is an earlier project's."""
    earlier, bundle = write(tmp_path / "old", 1), write(tmp_path / "apps/me.new.1.0.0.c0ffee12", 64)
    monkeypatch.chdir(earlier)
    monkeypatch.setattr(sys, "path", [str(earlier), str(bundle), *sys.path])
    yield bundle
    for name in [name for name in sys.modules if name.partition(".")[0] == "myapp"]:
        del sys.modules[name]


@pytest.mark.parametrize("file", ["myapp/task.py", "alone.py"])
def test_a_file_and_its_imports_come_from_the_bundle(bundle, file):
    assert registry.load(f"{bundle / file}:net")().in_features == 64


@pytest.mark.parametrize(
    "override",
    ["model.name=myapp.task:net", "model.name=myapp/task.py:net", "model={name='myapp.task:net'}"],
)
def test_an_override_names_the_bundles_package(bundle, override):
    experiment = load_experiment(*in_bundle("e.toml", [override]))
    assert experiment.model.name == f"{bundle}/myapp/task.py:net"


@pytest.mark.long
@pytest.mark.flower
def test_flwr_run_works_in_projects_that_have_a_package_of_the_same_name(tmp_path):
    with quiet_environment(tmp_path / "home") as environment:
        for name, hidden in (("first", 3), ("second", 5)):
            write_project(project := tmp_path / name)
            (project / "myapp").mkdir()
            (project / "myapp/__init__.py").write_text(f"HIDDEN = {hidden}\n")
            (project / "myapp/task.py").write_text(
                "from torch import nn\nfrom myapp import HIDDEN\n"
                "net = lambda: nn.Sequential(nn.Linear(64, HIDDEN), nn.Linear(HIDDEN, 10))\n"
            )
            (project / "experiment.toml").write_text("rounds = 1\n")
            config = f"out='{project}/out' set='model.name=myapp.task:net'"
            words = ["flwr", "run", ".", "--stream", "--run-config", config]
            done = call(*words, cwd=project, env=environment, timeout=900)
            assert (project / "out/model.safetensors").exists(), done.stdout + done.stderr
            results = fedlab.load(project / "out")
            assert results.status == "finished"
            assert (hidden, 64) in [tuple(t.shape) for t in results.state_dict().values()]
