import gc
import sys

import pytest

from fedlab.cli.imports import lasting_imports


@pytest.mark.parametrize("is_own_process", [True, False])
def test_imports_are_frozen_only_in_the_commands_own_process(monkeypatch, is_own_process):
    frozen = []
    monkeypatch.setattr(gc, "freeze", lambda: frozen.append(True))
    if is_own_process:
        monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(ImportError), lasting_imports():
        assert gc.isenabled() != is_own_process
        raise ImportError
    assert gc.isenabled() and bool(frozen) == is_own_process
