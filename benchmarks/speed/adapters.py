"""LoRA on a pretrained encoder, against a plain loop with peft. Each has a process of its own."""

import csv
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from table import Table, speed

from fedlab.core import Node
from fedlab.datasets.reviews import Reviews
from fedlab.models.pretrained.hub import folder_of

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRAIN = {"lr": 0.002, "batch_size": 16, "steps": 5}
ROUNDS, PER_ROUND, MAX_LENGTH, ROWS, TEST_ROWS = 3, 4, 48, 20_000, 100

_FEDLAB = """
import json, sys, time, fedlab
time.perf_counter = time.process_time  # so that rounds_s counts CPU seconds, as the loop does
timing = fedlab.run(json.loads(sys.argv[1]), out=sys.argv[2], quiet=True).summary["timing"]
print(timing["rounds_s"], open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def against_peft(table: Table) -> None:
    texts = Reviews.model_validate({"name": "reviews", "rows": ROWS}).tables(Node({}, True))[0]
    sentences, moods = texts.arrays[:, 0].tolist(), texts.values[:, 0].astype(int).tolist()
    rows = [[f"{text} {text}", mood] for text, mood in zip(sentences, moods, strict=True)]
    for clients in (10, 1000):
        with tempfile.TemporaryDirectory() as folder:
            (ours, our_mb), (theirs, their_mb) = _both(Path(folder), rows, clients)
        table.row(
            {
                "Clients": f"{clients:,}",
                "fedlab": speed(ours),
                "peft loop": speed(theirs),
                "Speed ratio": f"**{ours / theirs:.2f}**",
                "fedlab, MB": f"{our_mb:.0f}",
                "Loop, MB": f"{their_mb:.0f}",
                "Memory ratio": f"**{our_mb / their_mb:.2f}**",
            }
        )


def _both(folder: Path, rows: list[list], clients: int) -> list[tuple[float, float]]:
    """Client updates per CPU second, and the peak memory in MB."""
    test, train = rows[:TEST_ROWS], rows[TEST_ROWS:]
    for name, own in (("train", train), ("test", test)):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text", "mood"], *own])
    experiment = {
        "rounds": ROUNDS,
        "evaluate_every": ROUNDS,
        "data": {"path": f"{folder}/train.csv", "test_path": f"{folder}/test.csv"}
        | {"text": "text", "label": "mood", "max_length": MAX_LENGTH},
        "clients": {"count": clients, "per_round": PER_ROUND},
        "model": {"name": "hf", "id": MODEL},
        "adapter": {"name": "lora", "rank": 8},
        "train": TRAIN | {"optimizer": "adamw"},
    }
    shards = [[train[row] for row in own] for own in np.array_split(range(len(train)), clients)]
    work = {"model": str(folder_of(MODEL, None)), "clients": shards, "test": test}
    work |= {"rounds": ROUNDS, "per_round": PER_ROUND, "max_length": MAX_LENGTH}
    (folder / "work.json").write_text(json.dumps(work | TRAIN))
    commands = (
        ["-c", _FEDLAB, json.dumps(experiment), folder / "run"],
        [Path(__file__).with_name("with_peft.py"), folder / "work.json"],
    )
    # Side by side, so that other load on the machine slows both alike.
    with ThreadPoolExecutor() as pool:
        outputs = [*pool.map(subprocess.check_output, ([sys.executable, *c] for c in commands))]
    found = []
    for printed in outputs:
        seconds, kilobytes = map(float, printed.split())
        found.append((ROUNDS * PER_ROUND / seconds, kilobytes * 1024 / 1e6))
    return found
