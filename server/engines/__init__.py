"""The grids that `fedlab run` provides."""

NAMES = {
    "engine": {
        "local": ".local:local_engine",
        "ray": ".ray:ray_engine",
    },
}
