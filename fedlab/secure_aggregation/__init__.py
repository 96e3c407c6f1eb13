"""What both halves of secure aggregation share."""

NAMES = {
    "secure_aggregation": {
        "bonawitz": ".pairwise:PairwiseMasking",
    },
}
