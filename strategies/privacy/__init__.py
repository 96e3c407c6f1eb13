"""Mechanisms of differential privacy."""

NAMES = {
    "privacy": {
        "central": ".client_level:Central",
        "local": ".client_level:Local",
        "dp-sgd": ".example_level:DPSGD",
        "dicesgd": ".example_level:DiceSGD",
    },
}
