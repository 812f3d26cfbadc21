"""The rules of docs/architecture.md that import-linter cannot express, because `megatron` is one package to it."""

import ast
import re
import runpy
from functools import cache
from pathlib import Path

import pytest

from energon_mm.models.registry import list_model_types

ROOT = Path(__file__).parents[1]


@cache
def list_nodes(directory):
    files = sorted((ROOT / directory).rglob("*.py"))
    return [
        (str(file.relative_to(ROOT / directory)), node)
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
    ]


def find_importers(directory, module_pattern):
    """Return the files that import a module or name whose dotted path matches `module_pattern`."""
    files = set()
    for file, node in list_nodes(directory):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            files.update(file for alias in node.names if re.match(module_pattern, prefix + alias.name))
    return files


@pytest.mark.parametrize(
    ("module_pattern", "package"), [(r"megatron\.energon", "data"), (r"megatron\.(core|training)", "training")]
)
def test_one_package_imports_each_framework(module_pattern, package):
    assert {file.partition("/")[0] for file in find_importers("energon_mm", module_pattern)} == {package}


def test_one_module_imports_the_undocumented_modules_of_energon():
    assert find_importers("energon_mm", r"megatron\.energon\.(?!epathlib\.)\w+\.") == {"data/energon_internals.py"}


def test_only_the_internals_modules_use_private_names_of_other_objects():
    uses = find_importers("energon_mm", r"(?!energon_mm)\w.*\._[a-z]")
    for file, node in list_nodes("energon_mm"):
        is_private = isinstance(node, ast.Attribute) and re.fullmatch(
            r"_(?!_|exit$|make$|replace$|asdict$)\w+", node.attr
        )
        # These names are instances of the class that uses them.
        if is_private and ast.unparse(node.value) not in ("self", "cls", "clone", "template"):
            uses.add(file)
    assert uses == {
        "core/torch_internals.py",
        "core/transformers_internals.py",
        "data/energon_internals.py",
        "data/storage_internals.py",
        "training/megatron_internals.py",
    }


def test_only_the_registry_and_the_families_name_a_model_type():
    names = list_model_types().keys() - {"transformers"}  # That one is also a batch format.
    files = {file for file, node in list_nodes("energon_mm") if isinstance(node, ast.Constant) and node.value in names}
    assert "models/registry.py" in files and all(re.match("models/(?!common/)", file) for file in files)


def test_tests_do_not_import_one_another():
    assert find_importers("tests", r"tests\.support") and not find_importers("tests", r"tests\.(\w+\.)*test_")


@pytest.mark.slow
def test_the_api_reference_matches_the_docstrings():
    script = runpy.run_path(ROOT / "scripts/generate_api_docs.py")
    assert script["OUTPUT_FILE"].read_text(encoding="utf-8") == script["generate_reference"]()
