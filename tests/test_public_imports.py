"""Built-in methods use nothing that a user's plug-in cannot."""

import ast
import importlib
import inspect
import re
from functools import cache
from pathlib import Path

import pytest
from kit import ROOT

FILES = sorted(
    file.relative_to(ROOT)
    for top in ("experiments", "strategies")
    for file in (ROOT / top).rglob("*.py")
)
FOREIGN = {"options._devices"}
"""Members of other libraries' objects that happen to have the name of one of ours."""


@cache
def public():
    """By package, the names that are both in its `__all__` and in docs/api.md."""
    found = {}
    for section in (ROOT / "docs/api.md").read_text("utf-8").split("\n## ")[1:]:
        package = section.partition("\n")[0].strip("`")
        cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        exported = importlib.import_module(package).__all__
        found[package] = {*re.findall(r"`(\w+)", cells)} & {*exported}
    return found


def is_ours(module):
    return module.partition(".")[0] == "fedlab"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
def private_members():
    """What the platform's public classes and their bases define or assign under a private name."""
    packages = [name for name in public() if not name.startswith("fedlab.experiments")]
    objects = (getattr(importlib.import_module(p), name) for p in packages for name in public()[p])
    classes = {base for one in objects if inspect.isclass(one) for base in one.__mro__}
    own = [cls for cls in classes if cls.__module__.startswith("fedlab.")]
    trees = {file: ast.parse(Path(file).read_bytes()) for file in {*map(inspect.getfile, own)}}
    return {
        cls: members(node)
        for cls in own
        for node in trees[inspect.getfile(cls)].body
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__
    }


def members(definition):
    """The private names that a class defines, or assigns on `self`."""
    found = set()
    for node in definition.body:
        if isinstance(node, ast.FunctionDef):
            found.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
            found |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.add(node.attr)
    return {*filter(is_private, found)}


def bad_imports(file, tree):
    allowed = (
        {"fedlab.core": public()["fedlab.core"]} if file.parts[0] == "strategies" else public()
    )
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names if is_ours(one.name))
        elif isinstance(node, ast.ImportFrom) and node.level >= len(file.parts):
            yield "." * node.level + (node.module or "")
        elif isinstance(node, ast.ImportFrom) and not node.level and is_ours(node.module):
            names = {one.name for one in node.names} - allowed.get(node.module, set())
            yield from (f"{node.module}.{name}" for name in sorted(names))


def private_uses(tree, namespace):
    """A base's private member that a class uses or overrides, or one read from another object."""
    every, defined = set().union(*private_members().values()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            bases = getattr(namespace.get(node.name), "__mro__", ())
            inherited = set().union(*(private_members().get(base, ()) for base in bases))
            used = {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
            yield from sorted((used | members(node)) & inherited)
            defined |= members(node)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in every:
            on_self = ast.unparse(node.value) in ("self", "cls", "super()")
            if not (on_self or node.attr in defined or ast.unparse(node) in FOREIGN):
                yield node.attr


def test_built_in_methods_keep_to_the_public_api():
    faults = []
    for file in FILES:
        tree = ast.parse((ROOT / file).read_bytes())
        name = ".".join(("fedlab", *file.with_suffix("").parts)).removesuffix(".__init__")
        found = [*bad_imports(file, tree), *private_uses(tree, vars(importlib.import_module(name)))]
        faults += [f"{file}: {fault}" for fault in found]
    assert len(FILES) > 100 and not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("experiments/a.py", "from fedlab.core.network import Network"),
        ("experiments/a.py", "from fedlab.core import accounting"),
        ("experiments/a.py", "import fedlab.base.codec"),
        ("experiments/a.py", "from ..server import loop"),
        ("experiments/a/b.py", "def f():\n    from ...server import loop"),
        ("strategies/a.py", "from fedlab.server import SupervisedServer"),
    ],
)
def test_a_private_import_is_caught(file, line):
    assert [*bad_imports(Path(file), ast.parse(line))]


@pytest.mark.parametrize(
    "body", ["def f(self): return self._scene", "def _draw(self): pass", "def f(s, h): h._learner"]
)
def test_a_private_member_is_caught(body):
    text = f"from fedlab.server import SupervisedServer\nclass Own(SupervisedServer):\n    {body}"
    exec(text, namespace := {})
    assert [*private_uses(ast.parse(text), namespace)]
