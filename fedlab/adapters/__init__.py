"""Adapters, which train a few weights in place of a frozen model's."""

NAMES = {
    "adapter": {
        "lora": ".lora:LoRA",
        "head": ".head:Head",
        "pissa": ".pissa:PiSSA",
        "flora": ".flora:FastLoRA",
        "superpos-prompt": ".superpos_prompt:SuperPosPrompt",
        "tinytrain": ".tinytrain.adapter:TinyTrain",
    },
}
