"""Where the parts that stored runs name by their module are now."""

MOVED = {
    "fedlab.clients.supervised:SupervisedClients": "fedlab.clients:SupervisedClients",
    "fedlab.core.bandit": "fedlab.workloads.bandit",
    "fedlab.core.data": "fedlab.data",
    **{
        f"fedlab.core.data.{name}": f"fedlab.data.readers.{name}"
        for name in ("arff", "arrays", "delimited", "frames", "images", "libsvm")
    },
    **{
        f"fedlab.core.data.{name}": f"fedlab.datasets.{name}"
        for name in (
            "digits",
            "foreign",
            "mapped",
            "named",
            "published",
            "shakespeare",
            "synthetic",
        )
    },
    "fedlab.core.learning:SupervisedExperiment": "fedlab.core:SupervisedExperiment",
    "fedlab.core.models.model": "fedlab.core.model",
    "fedlab.core.masking": "fedlab.secure_aggregation.pairwise",
    "fedlab.core.matching": "fedlab.workloads.matching",
    "fedlab.core.matching.trust_region": "fedlab.core.trust_region",
    "fedlab.core.metrics": "fedlab.metrics",
    "fedlab.core.metrics.fairret": "fedlab.losses.fairret",
    "fedlab.core.models": "fedlab.models",
    "fedlab.core.models.lstm:NextCharacter": "fedlab.losses.next_character:NextCharacter",
    "fedlab.core.models.lvq:GLVQ": "fedlab.losses.glvq:GLVQ",
    "fedlab.server.supervised:SupervisedServer": "fedlab.server:SupervisedServer",
    "fedlab.strategies.transforms": "fedlab.strategies",
    "fedlab.strategies.transforms.arbitrary_sampling": "fedlab.strategies.samplers.weighted",
    "fedlab.strategies.transforms.client_privacy": "fedlab.strategies.privacy.client_level",
    "fedlab.strategies.transforms.compression": "fedlab.strategies.compressors",
    "fedlab.strategies.transforms.example_privacy": "fedlab.strategies.privacy.example_level",
    "fedlab.strategies.transforms.sampling": "fedlab.strategies.samplers.uniform",
}
"""From an object, a module or a package of release 1 to today's. The longest match counts."""
