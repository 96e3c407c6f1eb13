"""The server half of `fedlab deploy evaluate`."""

import json
from pathlib import Path

from fedlab.core import Call, Federation, InputError, Metrics, Overview, Reply, ServerHalf, Tree
from fedlab.core.scoring import CLIENTS_FILE
from fedlab.protocol.findings import write_findings
from fedlab.protocol.run_folder import RunFolder, write_atomically
from fedlab.workloads.validation.experiment import ExternalValidation, hash_of
from fedlab.workloads.validation.findings import ROWS
from fedlab.workloads.validation.sums import Validation, added


class ValidationServer(ServerHalf[ExternalValidation]):
    def agree(self, descriptions: list[Tree]) -> Tree:
        experiment = self.experiment
        model = experiment.trained.open_predictor().read(Path(experiment.run))
        if hash_of(model) != experiment.model_hash:
            raise InputError(f"the model in {experiment.run} has changed. Evaluate it anew.")
        return {"model": model}

    def prepare(self, agreed: Tree) -> None:
        predictor, model = self.experiment.trained.open_predictor(), agreed["model"]
        self._validation = Validation(predictor.schema(model), predictor.task(model))

    def overview(self) -> Overview:
        return Overview({"Model": self.experiment.run, "Rows": "all rows of each site"})

    def start(self) -> Tree:
        return {}

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        sites, shapes = range(self.experiment.population), self._validation.shapes()
        reply = federation.call(
            Call("validate", sites, gather=True, shapes=shapes, quorum=len(sites))
        )
        return {"sums": [update.values for update in reply.each.values()], "rows": reply.weight}, {}

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        self.final_reply = Reply([*range(len(state["sums"]))], weight=state["rows"])
        each = [{name: own.numpy() for name, own in sums.items()} for sums in state["sums"]]
        names, total = json.loads(RunFolder(folder).sites.read_bytes())["sites"], added(each)
        by_site = dict(zip(names, each, strict=True))
        write_findings(folder, self._validation.findings(total, by_site))
        clients = [
            {"client": client, "name": name, "test_rows": round(float(own[ROWS]))}
            | self._validation.metrics(own)
            for client, (name, own) in enumerate(by_site.items())
        ]
        write_atomically(folder / CLIENTS_FILE, json.dumps(clients).encode())
        return self._validation.metrics(total)
