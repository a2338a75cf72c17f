"""What the contracts in pyproject.toml cannot see, since they leave out imports for typing."""

from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import omni_rl


def package_of(module):
    return ".".join(module.split(".")[:2])


def test_no_import_circle_crosses_a_package_and_the_core_names_nothing_above_it():
    graph = grimp.build_graph("omni_rl", cache_dir=None)
    imported = {package_of(module): set() for module in graph.modules}
    for module in graph.modules:
        others = set(map(package_of, graph.find_modules_directly_imported_by(module)))
        imported[package_of(module)] |= others - {package_of(module)}
    assert imported["omni_rl.core"] == set()
    TopologicalSorter(imported).prepare()  # raises, and names the circle


def test_no_folder_has_over_22_files():
    counts = Counter(path.parent for path in Path(omni_rl.__file__).parent.rglob("*.py"))
    assert {folder: count for folder, count in counts.items() if count > 22} == {}
