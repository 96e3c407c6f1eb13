"""Trees in XGBoost's JSON format, written without XGBoost."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedlab.workloads.trees.bins import MISSING
from fedlab.workloads.trees.forest import LEAF, left_children
from fedlab.workloads.trees.model import LARGEST, Boosted, TreeSchema
from fedlab.workloads.trees.objective import Objective

from ..export.description import Description, column_facts
from ..export.snippets import for_xgboost

MODEL_FILE = "model.json"
_FORMAT_VERSION = [2, 1, 0]
_NO_PARENT = 2**31 - 1


def write_xgboost(
    model: Boosted,
    nodes: Mapping[str, np.ndarray],
    schema: TreeSchema,
    objective: Objective,
    folder: Path,
) -> Description:
    """A tree with several outputs becomes one tree for each, all with the same splits."""
    forest, features, width = model.forest, schema.features, objective.width
    values = forest.value.astype(np.float64)
    # The first tree takes the start, which older versions of XGBoost cannot hold for each output.
    values[: forest.sizes[0]] += objective.start
    if schema.task == "regression":
        values *= schema.target_scale
        values[: forest.sizes[0]] += schema.target_mean
    thresholds, trees = model.thresholds().clip(max=LARGEST), list[dict[str, Any]]()
    for place in range(len(forest)):
        own = forest.nodes_of(slice(place, place + 1))
        structure, is_leaf = _structure(model, own), forest.column[own] == LEAF
        for output in range(width):
            numbers = {
                "base_weights": values[own, output],
                "split_conditions": np.where(is_leaf, values[own, output], thresholds[own]),
                "loss_changes": nodes["gain"][own] / width,
                "sum_hessian": nodes["hessian"][own, output],
            }
            floats = {name: own.astype(np.float64).tolist() for name, own in numbers.items()}
            trees.append({"id": len(trees)} | structure | floats)
    is_softmax = schema.task == "classification" and not objective.is_binary
    learner = {
        "attributes": {},
        "feature_names": _feature_names([column.name for column in features]),
        "feature_types": ["float" if own.categories is None else "c" for own in features],
        "gradient_booster": {
            "name": "gbtree",
            "model": {
                "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
                "iteration_indptr": [*range(0, len(trees) + 1, width)],
                "tree_info": [*range(width)] * len(forest),
                "trees": trees,
            },
        },
        "learner_model_param": {
            "base_score": "0" if is_softmax or schema.task == "regression" else "0.5",
            "boost_from_average": "0",
            "num_class": str(width * is_softmax),
            "num_feature": str(len(features)),
            "num_target": str(1 if is_softmax else width),
        },
        "objective": _objective(schema.task, width * is_softmax),
    }
    text = json.dumps({"learner": learner, "version": _FORMAT_VERSION}, ensure_ascii=False)
    (folder / MODEL_FILE).write_text(text, "utf-8")
    facts = {
        "format": "xgboost",
        "task": schema.task,
        "outputs": schema.outputs[-width:],
        "input": {"shape": [None, len(features)], "columns": [*map(column_facts, features)]},
    }
    return Description("an XGBoost model", facts, *for_xgboost(schema, MODEL_FILE))


def _structure(model: Boosted, own: slice) -> dict[str, Any]:
    column = model.forest.column[own]
    is_split, child = column != LEAF, left_children(column)
    by_category = np.flatnonzero(is_split & model.bins.categorical[column])
    # XGBoost lists the categories that go right.
    listed = [np.flatnonzero(~model.left_bins(own.start + at)[1:]).tolist() for at in by_category]
    sizes = [len(categories) for categories in listed]
    return {
        "left_children": child.tolist(),
        "right_children": np.where(is_split, child + 1, -1).tolist(),
        "parents": [_NO_PARENT, *np.flatnonzero(is_split).repeat(2).tolist()],
        "split_indices": column.clip(0).tolist(),
        "split_type": np.isin(np.arange(len(column)), by_category).astype(int).tolist(),
        "default_left": (model.forest.goes_left[own, 0] >> MISSING & 1).tolist(),
        "categories": [category for categories in listed for category in categories],
        "categories_nodes": by_category.tolist(),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(model.bins.sizes)),
            "num_nodes": str(len(column)),
            "size_leaf_vector": "1",
        },
    }


def _objective(task: str, classes: int) -> dict[str, Any]:
    if classes:
        return {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(classes)}}
    name = "reg:squarederror" if task == "regression" else "binary:logistic"
    return {"name": name, "reg_loss_param": {"scale_pos_weight": "1"}}


def _feature_names(names: list[str]) -> list[str]:
    """XGBoost refuses brackets and <, and does not read every escape of JSON."""
    plain = [re.sub(r"[\[\]<\x00-\x1f]", "_", name) for name in names]
    return plain if len({*plain}) == len(plain) else [f"{at}_{n}" for at, n in enumerate(plain)]
