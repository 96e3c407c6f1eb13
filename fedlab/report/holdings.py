"""The section of report.html on who holds what, from the run's round-0.json."""

from collections.abc import Mapping
from typing import Any

from .chart import holdings_chart
from .markup import remark


def partition_section(partition: Mapping[str, Any], on_sites: bool) -> str:
    if not partition or partition["population"] < 2:
        return ""
    clients, classes = partition["clients"], partition["classes"]
    about = "Each client's training rows."
    if classes:
        about += " The more colour, the larger a class's share of them."
    if len(clients) < partition["population"]:
        about += f" These are {len(clients)} of {partition['population']:,} clients."
    if len(classes) < partition["all_classes"]:
        about += f" These are the {len(classes)} most frequent of {partition['all_classes']:,}."
    if on_sites and classes:
        about += " A count below a site's min_count is blank, and may be added to its largest one."
    chart = holdings_chart(clients, partition["rows"], classes, partition["counts"])
    return f"<h2>Partition</h2>{remark(about)}<figure>{chart}</figure>"
