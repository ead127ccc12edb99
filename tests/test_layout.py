"""The rules of docs/architecture.md that import-linter does not check."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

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


def test_the_head_of_the_architecture_page_needs_one_file_and_one_line(tmp_path):
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text("utf-8")
    (tmp_path / "bias_free.py").write_text("import torch\n" + page.split("```python")[1].split("```")[0])
    script = (
        "from orthokit._core.registry import HEADS; HEADS['bias-free'] = 'bias_free:BiasFreeKind';"
        "import orthokit as ok;"
        "run = ok.train('digits', head='bias-free', width=0.06, epochs=1, report=False);"
        "assert ok.load(run).model[-1].bias is None and run.metrics['test_accuracy'] > 0.5"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
