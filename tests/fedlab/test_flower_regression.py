"""`glm` and `survival` under a real `flwr run`."""

import pytest
import tomli_w
from flower import flower_app
from regressions import cohort, table, write_sites

import fedlab

pytestmark = [pytest.mark.long, pytest.mark.flower]
TABLES = {
    "glm": {"family": "binomial", "formula": "ill ~ age + ward + site"},
    "survival": {"time": "days", "event": "died", "by": "sex", "formula": "age + ward"},
}


def test_flower_gives_the_tables_of_the_local_engine(tmp_path):
    data = {"path": write_sites(cohort(), tmp_path / "data")["data.path"]}
    with flower_app(tmp_path, nodes=2) as flwr_run:
        for workload, settings in TABLES.items():
            file, out = tmp_path / f"{workload}.toml", tmp_path / workload
            file.write_text(tomli_w.dumps({"workload": workload, "data": data, workload: settings}))
            output = flwr_run(file, [], out)
            assert (flower := fedlab.load(out)).status == "finished", output
            local = fedlab.run(file, out=tmp_path / f"local-{workload}", workers=2, quiet=True)
            assert table(flower).equals(table(local)) and flower.metrics == local.metrics
