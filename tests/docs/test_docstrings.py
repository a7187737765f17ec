"""The API reference is generated from the docstrings, so each must match its signature."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import fiftyone_dualmem as dm

RETURNED_TYPES = {"DualMemError", "Filter", "Group"}
"""The package returns or raises these, so their examples name them without calling them."""
REFERENCE = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")


def get_public_name(node):
    is_public = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "dm"
    return node.attr if is_public else None


def iterate_listed_methods():
    for owner, names in re.findall(r"dualmem\.(\w+)\n +options:\n +members: \[(.*?)\]", REFERENCE, re.DOTALL):
        members = (getattr(getattr(dm, owner), name) for name in re.findall(r"\w+", names))
        yield from filter(inspect.isfunction, members)


def get_documented_arguments(member):
    section = inspect.getdoc(member).partition("\nArgs:\n")[2].partition("\n\n")[0]
    return re.findall(r"^    (\w+): \S", section, re.MULTILINE)


def parse_example(member):
    example = re.search(r"\nExample:\n +```python\n(.*?) +```", inspect.getdoc(member), re.DOTALL)
    assert example, f"{member.__qualname__} has no example"
    tree = ast.parse(textwrap.dedent(example[1]))
    compile(tree, member.__qualname__, "exec")
    return tree


def assert_call_binds(function, call, *leading_arguments):
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    inspect.signature(function).bind(*leading_arguments, *call.args, **keywords)


def test_reference_lists_every_public_name_once():
    assert sorted(re.findall(r"^::: fiftyone_dualmem\.(\w+)$", REFERENCE, re.MULTILINE)) == sorted(dm.__all__)


@pytest.mark.parametrize("name", sorted(set(dm.__all__) - {"DualMemError", "Filter"}))
def test_each_argument_is_documented(name):
    member = getattr(dm, name)
    assert get_documented_arguments(member) == list(inspect.signature(member).parameters)


@pytest.mark.parametrize("name", dm.__all__)
def test_example_has_valid_arguments(name):
    tree = parse_example(getattr(dm, name))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and get_public_name(node.func)]
    for call in calls:
        assert_call_binds(getattr(dm, call.func.attr), call)

    uses = ast.walk(tree) if name in RETURNED_TYPES else [call.func for call in calls]
    assert name in map(get_public_name, uses)


@pytest.mark.parametrize("method", list(iterate_listed_methods()), ids=lambda method: method.__qualname__)
def test_listed_method_documents_arguments_and_example(method):
    assert ["self", *get_documented_arguments(method)] == list(inspect.signature(method).parameters)

    calls = [node for node in ast.walk(parse_example(method)) if isinstance(node, ast.Call)]
    method_calls = [call for call in calls if getattr(call.func, "attr", None) == method.__name__]
    assert method_calls
    for call in method_calls:
        assert_call_binds(method, call, "self")
