import json
import sys
import weakref

from kit import SMALL
from processes import call
from torch import nn

PEAKS = """
import json, resource, sys, fedlab

def peak(name, *changes):
    base = {"data": {"name": "synthetic", "samples_per_client": 10}, "clients": {"count": 20000}}
    fedlab.run(base, *changes, out=f"{sys.argv[1]}/{name}", quiet=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

print(json.dumps([
    peak("warm", "rounds=20", "clients.per_round=100"),
    peak("long", "rounds=200", "clients.per_round=100"),
    peak("wide", "rounds=2", "clients.per_round=10000"),
]))
"""


def test_memory_is_flat_over_rounds_and_cohorts(tmp_path):
    warm, long, wide = json.loads(call(sys.executable, "-c", PEAKS, tmp_path).stdout)
    assert long - warm < 25
    assert wide - warm < 60  # 10,000 stacked models would take 380 MB


def test_a_run_leaves_none_of_its_objects_to_the_next(run):
    made = weakref.WeakSet()

    def model(in_features, out_features):
        made.add(module := nn.Linear(in_features, out_features))
        return module

    run(SMALL, {"model": model})
    assert not made
