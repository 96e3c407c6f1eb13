"""A model as Transformers knows it, which is also how `fedlab export` writes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Published:
    id: str
    revision: str | None
    folder: Path
    """Where its files are on this machine."""
    auto_class: str
    """The name of the class of Transformers that loads it."""
    options: dict[str, Any]
    """What that class needs to build the head."""
    takes_images: bool
    processor: Any
    """The tokenizer or image processor. None if the run's data came ready for the model."""
