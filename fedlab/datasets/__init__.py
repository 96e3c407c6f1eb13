"""Data sets that go by a name."""

NAMES = {
    "data": {
        "digits": ".digits:Digits",
        "synthetic": ".synthetic:Synthetic",
        "reviews": ".reviews:Reviews",
        "mapped": ".mapped:Mapped",
        "torch": ".foreign:TorchDataset",
        "by-client": ".by_client:ByClient",
        "flower": ".foreign:FlowerDataset",
        "bibtex": ".named:Bibtex",
        "delicious": ".named:Delicious",
        "fashion-mnist": ".named:FashionMNIST",
        "cifar10": ".published:Cifar10",
        "femnist": ".published:Femnist",
        "shakespeare": ".shakespeare:Shakespeare",
    },
}
