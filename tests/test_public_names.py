"""Every public name is documented, and every error that a user can meet is public."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import controller
import controller.chat
import dataproto
import workers

ROOT = Path(__file__).parents[1]
PACKAGES = [dataproto, controller, controller.chat, workers]


def public_members(cls):
    """Its methods and properties, with those that it inherits from a class of this project."""
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in ("controller", "dataproto", "workers"):
            for name, value in vars(base).items():
                is_method = inspect.isroutine(value) or isinstance(value, property)
                if is_method and not name.startswith("_"):
                    yield name


@pytest.mark.parametrize("package", PACKAGES, ids=lambda p: p.__name__)
def test_every_public_name_and_method_has_a_docstring(package):
    texts = {}
    for name in package.__all__:
        value = getattr(package, name)
        # A dataclass that has no docstring is given its signature as one.
        texts[name] = value.__doc__ and not value.__doc__.startswith(f"{name}(")
        for member in public_members(value) if inspect.isclass(value) else ():
            texts[f"{name}.{member}"] = inspect.getdoc(getattr(value, member))
    assert [name for name, text in texts.items() if not text] == []


@pytest.mark.parametrize("package", [dataproto, controller], ids=lambda p: p.__name__)
def test_every_error_class_is_exported(package):
    defined = {
        node.name
        for path in (ROOT / package.__name__).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
        and any(re.search("(Error|Exception|Warning)$", ast.unparse(base)) for base in node.bases)
    }
    always_caught = {"Damaged", "NeedsPickleError", "NodeLost", "_CancelledAtTimeout"}
    caught_as_its_base = {"RequestError"}  # a DataProtoError with an HTTP status
    assert defined and defined - always_caught - caught_as_its_base <= set(package.__all__)


@pytest.mark.parametrize("package", PACKAGES, ids=lambda p: p.__name__)
def test_the_api_reference_has_every_public_name(package):
    page = (ROOT / f"docs/api/{package.__name__.split('.')[-1]}.md").read_text()
    assert sorted(re.findall(r"^::: [\w.]+\.(\w+)$", page, re.M)) == sorted(package.__all__)
