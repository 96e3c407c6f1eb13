"""The section of report.html that shows what the data was taken to be."""

from collections.abc import Mapping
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
