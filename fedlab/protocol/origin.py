"""The settings and data that a run's rounds were played with, which `resume` must keep to."""

import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedlab.base.errors import InputError
from fedlab.plugins.compatibility import Property

from .checkpoint import Origin, load_all
from .config import Override, flatten, load_experiment, to_toml, validate
from .digests import Digest, data_paths, digest
from .run_folder import RunFolder
from .workload import Experiment

CHANGED_DATA = "the data is not what this run started with"


def origin_of(experiment: Experiment, folder: RunFolder, simulated: bool) -> Origin:
    """On real machines the paths are each site's own, and no digest of a file leaves a site."""
    paths = data_paths(experiment) if simulated else {}
    digests = {key: digest(own, folder.path) for key, own in paths.items()}
    return {"settings": to_toml(experiment), "digests": {k: d for k, d in digests.items() if d}}


def stored_origin(folder: RunFolder) -> Origin | None:
    """None for a run of release 1, and for one that must start again anyway."""
    whole = (found for _, found in load_all(folder.checkpoints) if found is not None)
    return next((found.origin for found in whole), None)


def resumed_experiment(
    folder: RunFolder, overrides: tuple[Override, ...], origin: Origin | None
) -> Experiment:
    """Refuses a change to past rounds, whether by an override or by an edit of config.toml."""
    written = load_experiment(folder.config)
    if reason := written.ruled_out(Property.RESUME):
        raise InputError(f"this run cannot be resumed: {reason}.")
    # Data with a digest may move, since `check_data` finds out whether it is the same.
    free = {*written.adjustable, *(origin["digests"] if origin else ())}
    now = _flat(to_toml(written))
    if origin and _changed(before := _flat(origin["settings"]), now, free):
        with suppress(InputError):  # this release may have keys that the run's own lacked
            before = _flat(to_toml(validate(tomllib.loads(origin["settings"]))))
        if key := _changed(before, now, free):
            was, new = (repr(own[key]) if key in own else "not set" for own in (before, now))
            raise InputError(
                f"{folder.config} was edited: {key} was {was}, and is now {new}. "
                "resume cannot change it. Undo the edit, or start a new run from that file."
            )
    experiment = load_experiment(folder.config, overrides)
    if key := _changed(now, _flat(to_toml(experiment)), free):
        keeps = "model" in written.parts() and not written.ruled_out(Property.LABELLED_ROWS)
        how = f", with model.weights={folder.path} to go on from its model" if keeps else ""
        raise InputError(
            f"resume cannot change {key}, only {', '.join(written.adjustable)}. "
            f"Start a new run from {folder.config} instead{how}."
        )
    return experiment


def check_data(
    before: Origin, now: Origin, experiment: Experiment, note: Callable[[str], None]
) -> None:
    old_paths, new_paths = _flat(before["settings"]), _flat(now["settings"])
    for key in before["digests"] | now["digests"]:
        old, new = (own["digests"].get(key) for own in (before, now))
        old_path, new_path = old_paths.get(key), new_paths.get(key)
        if old_path != new_path and key in experiment.adjustable and not key.startswith("data."):
            continue  # another file on purpose, such as a truth to score against
        if old_path and new_path and not (old and new):
            continue  # it cannot be read on this machine, and its reader says so if that matters
        if not (old and new) or Digest(*old).content != Digest(*new).content:
            raise InputError(
                f"{CHANGED_DATA}: the content of {key} ({new_path or 'not set'}) differs. "
                "Restore it, or start a new run."
            )
        if Digest(*old).written != Digest(*new).written:
            note(
                f"{key} ({new_path}) was written or copied since the run began. It is too large "
                "to compare whole: its size and a sample are the same, but the rest may differ."
            )


def _flat(toml: str) -> dict[str, Any]:
    return flatten(tomllib.loads(toml))


def _changed(old: Mapping[str, Any], new: Mapping[str, Any], free: set[str]) -> str | None:
    differing = (
        key for key in {**old, **new} if _placeless(old.get(key)) != _placeless(new.get(key))
    )
    return next((key for key in differing if key not in free), None)


def _placeless(value: Any) -> str:
    """A plug-in's file may move along with its run. As text, so that NaN equals itself."""
    is_plugin = isinstance(value, str) and re.search(r"\.py:[\w.]+$", value)
    return repr(Path(value).name if is_plugin else value)
