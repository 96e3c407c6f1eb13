"""Any module as a `torch.export` program, from raw rows to logits or targets."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fedlab.base.errors import cause_of
from fedlab.base.randomness import seeded_torch
from fedlab.core import InputError, Schema, Table
from fedlab.core.calling import LOOKUPS, logits_of
from fedlab.core.frozen import Adapted

from ..predictor import Trained
from . import snippets
from .checking import agree, standardized
from .description import Description, column_facts
from .encoding import Encoding

PROGRAM_FILE = "model.pt2"

_ROWS = 5
_INSTEAD = "In Python, fedlab.load(RUN).model() gives the module itself."


class Program(nn.Module):
    def __init__(self, module: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.encoding = Encoding(schema) if schema.mean else nn.Identity()
        self.network, self._schema = module, schema

    def forward(self, rows: Tensor) -> Tensor:
        return self._schema.decode_targets(logits_of(self.network(self.encoding(rows))))


@torch.no_grad()
def write_program(trained: Trained, folder: Path) -> Description:
    schema, module, notes = trained.schema, trained.network.module, []
    name = trained.experiment.model.name
    rows, expected = _trial(module, schema, name)
    if trained.experiment.adapter:
        if (merged := _merged(trained, rows, expected)) is None:
            notes.append("The adapter cannot be merged, so the program holds it beside the model.")
        else:
            module = merged
    try:
        with _quiet():
            program = _traced(Program(module.requires_grad_(False), schema), rows)
            torch.export.save(program, folder / PROGRAM_FILE)
            loaded = torch.export.load(folder / PROGRAM_FILE).module()
            # The run's own module sees the same batches, as a row may depend on the others.
            found = [_outputs(loaded, batch) for batch in (rows, rows[:1])]
    except OSError:
        raise
    except Exception as error:  # a user's module may raise anything
        raise InputError(
            f"torch.export cannot trace the model '{name}' ({cause_of(error)}). Its forward must "
            f"not branch on a tensor's values or on the batch size, or leave PyTorch. {_INSTEAD}"
        ) from error
    alone = _outputs(trained.network.module, _encoded(rows[:1], schema))
    if not all(map(agree, (standardized(one, schema) for one in found), (expected, alone))):
        raise InputError(
            f"the model '{name}' gives other outputs once torch.export has traced it. Its forward "
            f"must depend on nothing but its input and its weights. {_INSTEAD}"
        )
    taken = _input_facts(program, rows, schema)
    facts = {
        "format": "torch.export",
        "task": schema.task,
        "outputs": schema.outputs,
        "input": taken,
    }
    code, usage = snippets.for_program(schema, taken, PROGRAM_FILE)
    return Description("a torch.export program", facts, code, usage, notes)


def _trial(module: nn.Module, schema: Schema, name: str) -> tuple[Tensor, Tensor]:
    """Made-up rows, so that no data is needed or stored, and the module's outputs for them."""
    errors = []
    for rows in _candidates(module, schema):
        try:
            return rows, _outputs(module, _encoded(rows, schema))
        except Exception as error:  # a user's module may raise anything
            errors.append(error)
    raise InputError(
        f"only a model that takes one tensor can be exported, and '{name}' fails on one of the "
        f"shape {(_ROWS, *schema.shape)} ({cause_of(errors[0])}). {_INSTEAD}"
    ) from errors[0]


def _candidates(module: nn.Module, schema: Schema) -> list[Tensor]:
    shape = (len(schema.columns),) if schema.columns else schema.shape
    with seeded_torch(0, "export"):
        rows = torch.rand(_ROWS, *shape, dtype=torch.float64)
    if not schema.mean:  # the schema does not tell whether such items are numbers or ids
        numbers, ids = rows.float(), rows.round().long()
        embeds = any(isinstance(layer, LOOKUPS) for layer in module.modules())
        return [ids, numbers] if embeds else [numbers, ids]
    values = rows.clone()
    if schema.scale:
        mean, scale = (rows.new_tensor(own) for own in (schema.mean, schema.scale))
        values = (rows.movedim(1, -1) * scale + mean).movedim(-1, 1).contiguous()
    for place, column in enumerate(schema.columns):
        if column.categories is not None:
            codes = (rows[:, place] * len(column.categories)).floor()
            values[:, place] = codes if column.categories else torch.nan
    values[-1] = torch.nan
    return [values]


def _encoded(rows: Tensor, schema: Schema) -> Any:
    """As `fedlab predict` does it."""
    if schema.columns:
        return schema.encode_inputs(Table(rows.numpy(), schema.columns))
    if schema.mean:
        return schema.encode_inputs(
            Table(rows.new_empty(len(rows), 0).numpy(), [], arrays=rows.numpy())
        )
    return rows


def _outputs(module: nn.Module, inputs: Tensor) -> Tensor:
    with seeded_torch(0, "export"):
        return logits_of(module(inputs.clone()))


def _merged(trained: Trained, rows: Tensor, expected: Tensor) -> nn.Module | None:
    assert trained.experiment.adapter
    with suppress(Exception):  # a user's layer may compute its weight from others
        module = Adapted(trained.network.module, [], []).copy()
        trained.experiment.adapter.merge(module)
        if agree(_outputs(module.eval(), _encoded(rows, trained.schema)), expected):
            return module
    return None


def _traced(module: Program, rows: Tensor) -> ExportedProgram:
    axes: dict[int, Any] = {0: Dim("batch")}
    if rows.ndim == 2 and not rows.is_floating_point():
        axes[1] = Dim.AUTO  # tokens, of any length that the module allows
    trace = partial(torch.export.export, module, (torch.zeros_like(rows[:2]),), None)
    try:
        program = trace(dynamic_shapes=(axes,))
    except Exception as error:
        if "Constraints violated" not in str(error):
            raise
        # `len(rows)` fixes the batch size, except for the slower tracer that reads bytecode.
        program = trace(dynamic_shapes=(axes,), strict=True)
    for graph in program.graph_module.modules():
        for node in getattr(getattr(graph, "graph", None), "nodes", ()):
            node.meta.pop("stack_trace", None)  # it has this machine's paths, and the source
    return program


def _input_facts(program: ExportedProgram, rows: Tensor, schema: Schema) -> dict[str, Any]:
    name = program.graph_signature.user_inputs[0]
    sizes = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
    facts = {
        "shape": [size if isinstance(size, int) else None for size in sizes],
        "dtype": str(rows.dtype).removeprefix("torch."),
    }
    return facts | ({"columns": [*map(column_facts, schema.columns)]} if schema.columns else {})


@contextmanager
def _quiet() -> Iterator[None]:
    """Where tracing fails, PyTorch prints the whole graph so far."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
