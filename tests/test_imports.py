"""No module imports itself by way of others, even for type checking. pyproject.toml holds the layers."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp


def test_imports_have_no_circle():
    graph = grimp.build_graph("postbus", "postbus.agents", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "postbus._engine.run" in imports["postbus._engine.slots"] and "postbus.agents.chat" in imports
    TopologicalSorter(imports).prepare()  # raises with the circle


def test_a_worker_or_a_publisher_loads_no_slow_library():
    program = "import sys; from postbus import Bus; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "asyncpg" in loaded
    assert not loaded & {"sqlalchemy", "alembic", "rich", "typer"}
