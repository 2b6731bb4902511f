"""Imports run one way, and the front end's parts never reach torch."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part may import those in the lines above its own. A loose module that is not named belongs to its package's line.
LAYERS = [
    "engine",
    "engine.checkpoints",
    "engine.inputs",
    "engine.link",
    "engine.ledger",
    "engine.driver engine.device",
    "engine.kernels",
    "engine.models",
    "engine.ranks",
    "server",
    "server.record",
    "server.access",
    "server.video server.schedule server.walks",
    "server.web",
    "server.intake",
    "server.live server.clips",
    "server.migration",
    "server.watch",
    "server.service",
    "server.routes",
    "server.app",
    "server.main",
]
LEVELS = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
RANK_SIDE = {"engine.device", "engine.kernels", "engine.models", "engine.ranks"}


def part_of(module):
    return part if (part := ".".join(module.split(".")[:2])) in LEVELS else module.split(".")[0]


def modules():
    for file in [*ROOT.glob("engine/**/*.py"), *ROOT.glob("server/**/*.py")]:
        yield ".".join(file.relative_to(ROOT).with_suffix("").parts), file


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    backwards = []
    for module, file in modules():
        ours = [name.removeprefix("worldreel.") for name in imports(file) if name.startswith("worldreel.")]
        for name in ours:
            user, used = part_of(module), part_of(name)
            if user != used and LEVELS.get(used, len(LAYERS)) >= LEVELS[user]:
                backwards.append(f"{module} imports {name}")
    assert not backwards


def test_no_test_imports_another():
    files = ROOT.glob("tests/**/*.py")
    assert not [(file.name, name) for file in files for name in imports(file) if re.match(r"tests\..*\btest_", name)]


def test_the_front_end_never_imports_torch():
    front = [f"worldreel.{module}" for module, _ in modules() if part_of(module) not in RANK_SIDE]
    script = f"import sys, worldreel.cli, {', '.join(front)}; sys.exit('torch' in sys.modules)"
    assert len(front) > 50 and subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
