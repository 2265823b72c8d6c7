"""import-linter compares siblings, so it misses a cycle through a package's `__init__.py`."""

import graphlib

import grimp

PACKAGES = ("fusion_center", "metalp", "nearfirst", "protocol", "sensor_node")


def test_no_module_imports_itself_indirectly():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # CycleError names the cycle
    assert order.index("protocol.errors") < order.index("nearfirst.cli")
