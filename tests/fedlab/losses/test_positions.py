"""Segmentation and tagging, against scikit-learn and PyTorch's own losses."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score, jaccard_score

from fedlab.core import Schema, seeded_torch
from fedlab.losses.positions import Segmentation, Tagging


def pooled(task, outputs, targets):
    """From the sums of three clients."""
    clients = zip(outputs.split([1, 5, 2]), targets.split([1, 5, 2]), strict=True)
    return task.pooled({"outcomes": sum(task.statistics(*own)["outcomes"] for own in clients)})


def drawn(*positions):
    """Class 3 neither occurs nor is predicted, and the first row has no label at all."""
    with seeded_torch(0, "positions"):
        outputs, targets = torch.randn(8, 4, *positions), torch.randint(3, (8, *positions))
        targets[torch.rand(targets.shape) < 0.2] = targets[0] = -100
    outputs[:, 3] = -9
    counted = targets != -100
    return outputs, targets, (targets[counted], outputs.argmax(1)[counted])


@pytest.mark.parametrize("positions", [(5, 6), (3, 4, 2)])
def test_dice_and_iou_add_up_over_clients(positions):
    outputs, targets, pair = drawn(*positions)
    assert pooled(Segmentation(), outputs, targets) == pytest.approx(
        {
            "accuracy": accuracy_score(*pair),
            "dice": f1_score(*pair, average="macro"),
            "iou": jaccard_score(*pair, average="macro"),
            "foreground_dice": f1_score(*pair, average="macro", labels=[1, 2]),
            "foreground_iou": jaccard_score(*pair, average="macro", labels=[1, 2]),
        }
    )


def test_tagging_counts_tokens_and_skips_padding():
    outputs, targets, pair = drawn(9)
    by_token = outputs.transpose(1, 2)
    expected = {"accuracy": accuracy_score(*pair), "f1": f1_score(*pair, average="macro")}
    assert pooled(Tagging(), by_token, targets) == pytest.approx(expected)
    losses = [0.0] + [F.cross_entropy(by_token[n], targets[n]).item() for n in range(1, 8)]
    assert Tagging().loss(by_token, targets).tolist() == pytest.approx(losses, rel=1e-5)


def test_one_output_is_the_log_odds_of_class_1():
    outputs = torch.linspace(-2, 3, 12).view(2, 1, 2, 3)
    targets = (torch.arange(12) % 2).view(2, 2, 3)
    losses = F.binary_cross_entropy_with_logits(outputs[:, 0], targets.float(), reduction="none")
    torch.testing.assert_close(Segmentation().loss(outputs, targets), losses.mean((1, 2)))
    found = Segmentation().predictions(outputs, Schema("segmentation", [*"01"], (1,)))
    assert found["prediction"].tolist() == ["0 0 0 0 0 1", "1 1 1 1 1 1"]


def test_outputs_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="each position"):
        Segmentation().loss(torch.zeros(2, 3, 4, 6), torch.zeros(2, 6, 4).long())
