"""No module imports itself by way of others, not even inside a function. `make lint` checks the folders' order."""

import grimp


def test_there_is_no_import_circle():
    graph = grimp.build_graph("xlm_models", "xlm_platform", cache_dir=None)
    imports = [(module, other) for module in graph.modules for other in graph.find_modules_directly_imported_by(module)]
    assert len(imports) > 100
    assert [(module, other) for module, other in imports if graph.chain_exists(other, module)] == []
