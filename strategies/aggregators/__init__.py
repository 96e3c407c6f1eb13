"""Rules that take the place of the mean, so that a few clients cannot steer the model."""

NAMES = {
    "aggregator": {
        "median": ".coordinatewise:Median",
        "trimmed-mean": ".coordinatewise:TrimmedMean",
        "krum": ".krum:Krum",
        "multi-krum": ".krum:MultiKrum",
        "geometric-median": ".geometric_median:GeometricMedian",
        "norm-bound": ".norm_bound:NormBound",
        "fltrust": ".fltrust:FLTrust",
        "flame": ".flame:Flame",
        "lora-svd": ".lora_svd:MeanOfProducts",
        "oracle": ".oracle:Oracle",
        "fedsku": ".fedsku:FedSKU",
        "meta-stackelberg": ".stackelberg.defence:MetaStackelberg",
    },
}
