"""The rules of docs/architecture.md that import-linter does not check."""

from collections import Counter

import grimp


def private_imports(graph):
    """Yield each import of a module with a leading underscore from outside the package that holds it."""
    for module in graph.modules:
        package, _, name = module.rpartition(".")
        if name.startswith("_") and package != "orthokit":
            for importer in graph.find_modules_that_directly_import(module):
                if package not in (importer, importer.rpartition(".")[0]):
                    yield importer, module


def test_no_package_imports_anothers_private_module():
    graph = grimp.build_graph("orthokit", cache_dir=None)
    assert not list(private_imports(graph))
    graph.add_import(importer="orthokit.papers._ocl", imported="orthokit.training._loop")
    assert list(private_imports(graph)) == [("orthokit.papers._ocl", "orthokit.training._loop")]


def test_no_package_has_over_about_a_dozen_modules():
    graph = grimp.build_graph("orthokit", cache_dir=None)
    sizes = Counter(module.rpartition(".")[0] for module in graph.modules if not graph.find_children(module))
    assert {package: size for package, size in sizes.items() if size > 13} == {}
