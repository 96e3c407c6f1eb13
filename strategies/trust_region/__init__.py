"""Trust regions, which fit the metric of graph matching."""

NAMES = {
    "trust_region": {
        "separate": ".separate:Separate",
    },
}
