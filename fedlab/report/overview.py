"""The section of report.html that shows what the data was taken to be."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fedlab.protocol.overview import COLUMN_HEADER, Overview

from .markup import remark, table


def data_section(summary: Mapping[str, Any]) -> str:
    """Empty if the summary has no overview, as that of release 1."""
    try:
        overview = TypeAdapter(Overview).validate_python(summary.get("data"))
    except ValidationError:
        return ""
    columns = table("Columns", overview.columns, COLUMN_HEADER) if overview.columns else ""
    if overview.more_columns:
        columns += remark(f"And {overview.more_columns:,} more columns.")
    facts = table("Data", overview.facts.items())
    return f'<div class="tables"><div>{facts}</div><div>{columns}</div></div>'


def common_data_section(summaries: Sequence[Mapping[str, Any]]) -> str:
    """Empty unless all these runs took their data to be the same."""
    same = summaries and all(own.get("data") == summaries[0].get("data") for own in summaries)
    return data_section(summaries[0]) if same else ""
