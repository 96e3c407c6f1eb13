"""Simulated faulty clients, to measure defences against."""

NAMES = {
    "attack": {
        "sign-flip": ".scaling:SignFlip",
        "label-flip": ".label_flip:LabelFlip",
        "ipm": ".inner_product:InnerProduct",
        "boost": ".scaling:Boost",
        "backdoor": ".backdoor:Backdoor",
    },
}
