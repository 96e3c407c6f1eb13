"""The [split] table: which part of the model each client holds."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from fedlab.core import InputError, Model, Settings

Share = Annotated[float, Field(gt=0, le=1)]


class Split(Settings):
    """Smaller versions of the model, for the weaker clients."""

    kind: Literal["layer", "stage", "width", "hetero"] = "stage"
    """A share keeps the network's first blocks (layer), each stage's first blocks (stage), each
    layer's first channels (width), or both of the last two (hetero)."""
    sizes: list[Share | dict[str, Any]] = Field([1.0, 0.67, 0.33], min_length=1, max_length=10_000)
    """For clients 0, 1, 2 and so on, repeated: a share of the model, or changes to [model]."""

    @field_validator("sizes", mode="wrap")
    @classmethod
    def _explain(cls, value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(
                "list shares above 0 and up to 1, as in [1, 0.5], or changes to [model], as in "
                f"[1, {{width = 16}}], not {value!r}."
            ) from None

    def submodels(self, model: Model) -> list[Model]:
        tables = (s if isinstance(s, dict) else self._changes(model, s) for s in self.sizes)
        try:
            return [type(model).model_validate(dict(model) | changes) for changes in tables]
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or "a size"
            raise InputError(f"split.sizes: {key} does not fit [model]: {first['msg']}") from None

    def _changes(self, model: Any, share: float) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if share < 1 and self.kind != "width":
            blocks = self._setting(model, "blocks", list)
            changes["blocks"] = first_blocks(blocks, share, by_stage=self.kind != "layer")
        if share < 1 and self.kind in ("width", "hetero"):
            unit = getattr(model, "width_unit", 1)
            width = self._setting(model, "width", int)
            changes["width"] = unit * max(1, round(share * width / unit))
        return changes

    def _setting(self, model: Model, key: str, kind: type) -> Any:
        if not isinstance(value := getattr(model, key, None), kind):
            raise InputError(
                f"split.sizes: a share needs a model with the {kind.__name__} '{key}', which "
                f"'{model.name}' lacks. List changes to [model], as in [1, {{hidden = [32]}}]."
            )
        return value


def first_blocks(blocks: list[int], share: float, by_stage: bool) -> list[int]:
    """How many blocks each stage keeps. By stage, all keep one, and later stages fill up first."""
    places = [(stage, block) for stage, count in enumerate(blocks) for block in range(count)]
    least = sum(map(bool, blocks)) if by_stage else 1
    if by_stage:
        places.sort(key=lambda place: (place[1] / blocks[place[0]], -place[0]))
    kept = [stage for stage, _ in places[: max(least, round(share * len(places)))]]
    return [*map(kept.count, range(len(blocks)))]
