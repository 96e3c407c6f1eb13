"""Warnings about a finished run of trees whose result looks wrong."""

from collections.abc import Sequence

from fedlab.core import Metrics
from fedlab.core.review import shortfall_of

_OVERFIT = 1.1  # times the least held-out loss


def review_trees(
    history: Sequence[Metrics], constant: Metrics, test_rows: float, has_split: bool
) -> list[str]:
    """`constant` has the scores of the best prediction that ignores the inputs."""
    if not has_split:
        return [
            "Warning: no tree has a split, so every row gets the same prediction. Lower "
            "trees.min_leaf_rows or trees.min_gain, and check the data with `fedlab inspect`."
        ]
    warnings, final = [], history[-1]
    for name in ("validation_loss", "test_loss"):
        losses = [line[name] for line in history if name in line]
        if name in final and final[name] > _OVERFIT * min(losses) and "best_round" not in final:
            warnings.append(
                f"Warning: {name} fell to {min(losses):.4g}, and then grew to {final[name]:.4g}. "
                "The trees overfit: add [early_stopping] with data.validation_fraction=0.2, or "
                "lower trees.depth."
            )
            break
    if shortfall := shortfall_of(final, constant, test_rows):
        warnings.append(
            "Warning: the model is no better than a constant prediction, or only within the "
            f"noise: {shortfall}. Check the data with `fedlab inspect`."
        )
    return warnings
