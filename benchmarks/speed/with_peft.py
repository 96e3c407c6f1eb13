"""FedAvg over LoRA, as one would write it with Transformers and peft. It does not import fedlab.

It reads its work from a JSON file, and prints its CPU seconds and its peak memory.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

torch.set_num_threads(1)
torch.manual_seed(0)
work, rng = json.loads(Path(sys.argv[1]).read_text()), np.random.default_rng(0)
tokenizer = AutoTokenizer.from_pretrained(work["model"])
model = AutoModelForSequenceClassification.from_pretrained(work["model"], use_kernels=False)
model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=8))
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]


def batch_of(rows: list[list]) -> dict[str, torch.Tensor]:
    texts, labels = zip(*rows, strict=True)
    options = {"padding": True, "truncation": True, "max_length": work["max_length"]}
    return {**tokenizer([*texts], **options, return_tensors="pt"), "labels": torch.tensor(labels)}


def load(weights: list[torch.Tensor]) -> None:
    for parameter, tensor in zip(trained, weights, strict=True):
        parameter.data.copy_(tensor)


started, weights = time.process_time(), [parameter.detach().clone() for parameter in trained]
model.train()
for _ in range(work["rounds"]):
    total, seen = [torch.zeros_like(tensor) for tensor in weights], 0
    for client in rng.choice(len(work["clients"]), work["per_round"], replace=False):
        rows = work["clients"][client]
        load(weights)
        optimizer = torch.optim.AdamW(trained, work["lr"], weight_decay=0)
        for _ in range(work["steps"]):
            drawn = rng.choice(len(rows), work["batch_size"])
            optimizer.zero_grad()
            model(**batch_of([rows[row] for row in drawn])).loss.backward()
            optimizer.step()
        for tensor, parameter in zip(total, trained, strict=True):
            tensor.add_(parameter.detach(), alpha=len(rows))
        seen += len(rows)
    weights = [tensor / seen for tensor in total]
load(weights)
model.eval()
with torch.no_grad():
    for start in range(0, len(work["test"]), work["batch_size"]):
        model(**batch_of(work["test"][start : start + work["batch_size"]]))
seconds = time.process_time() - started
print(seconds, Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
