"""Who may import whom, and what stays unloaded until it is needed."""

import ast
import json
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import bayesband as bb

PACKAGE = Path(bb.__file__).parent

# From the ground up, as in docs/architecture.md. Parts on one floor do not import each other.
FLOORS = [
    ["backend", "plotting"],
    ["validation", "scalar"],
    ["saving"],
    ["parts"],
    ["graph"],
    ["posteriors", "oracles", "feedback"],
    ["acquisition"],
    ["policies"],
    ["algorithms", "problems", "readers"],
    ["experiments"],
    ["optimization"],
    ["cli", "testing"],
    ["__main__"],
]
FLOOR = {part: height for height, parts in enumerate(FLOORS) for part in parts}


def used_names(tree):
    """(line, the word after `bayesband.`), from imports anywhere in a file and from `bb.word`."""
    aliases = {"bayesband"}
    for node in ast.walk(tree):
        paths = []
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
            aliases |= {alias.asname for alias in node.names if alias.name == "bayesband"}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in aliases:
            paths = [f"bayesband.{node.attr}"]
        for path in paths:
            if path.startswith("bayesband.") and not path.startswith("bayesband.__"):
                yield node.lineno, path.split(".")[1]


def upward_imports(part, source):
    stub = ast.parse((PACKAGE / "__init__.pyi").read_text("utf-8")).body
    homes = {
        alias.name: (node.module or alias.name).split(".")[0]
        for node in stub
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    used = ((line, homes.get(name, name)) for line, name in used_names(ast.parse(source)))
    return [(line, other) for line, other in used if other != part and FLOOR[other] >= FLOOR[part]]


def test_each_floor_imports_only_from_those_below():
    parts = {
        path: path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py"
    }
    assert not set(parts.values()) - set(FLOOR), "give each new part a floor, here and in the docs"
    assert not [
        f"{path.relative_to(PACKAGE)}:{line} imports {other}"
        for path, part in parts.items()
        for line, other in upward_imports(part, path.read_text("utf-8"))
    ]


def test_the_rule_sees_every_way_of_importing():
    source = (
        "import bayesband as b\n"
        "from bayesband.graph import Graph\n"
        "def save():\n"
        "    from bayesband.readers.logs import read_log\n"
        "    from bayesband import Policy\n"
        "    import bayesband.posteriors.base\n"
        "    b.simulate(b.__version__)\n"
    )
    found = upward_imports("oracles", source)
    assert found == [(4, "readers"), (5, "policies"), (6, "posteriors"), (7, "experiments")]


def test_no_modules_import_each_other_in_a_circle():
    trees = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text("utf-8")
        for path in PACKAGE.rglob("*.py")
    }
    needs = {
        module: {
            name
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.ImportFrom)
            for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            if name in trees
        }
        for module, source in trees.items()
    }
    assert set(TopologicalSorter(needs).static_order()) == set(trees)


HEAVY = {
    *("botorch", "dask", "gpytorch", "matplotlib", "numba", "numba.cuda", "openpyxl"),
    *("pandas", "pyro", "scipy.optimize", "scipy.stats", "sklearn", "torch"),
}
STEPS = {
    "import bayesband as bb": [],
    "import bayesband.cli.main": [],
    "policy = bb.Policy(bb.BetaBernoulli(16), bb.Thompson(), bb.TopK(4), bb.Cascade())": ["torch"],
    "policy.tell(policy.ask(), [0, 1, 0, 0])": ["numba"],
    "problem = bb.problems.Ranking([0.2] * 4 + [0.05] * 12, k=4)": [],
    "others = bb.algorithms.cascade_kl_ucb(16, k=4), bb.default_policy(problem)": [],
    "results = bb.simulate(problem, policy, rounds=10)": [],
    "results.summary()": ["pandas"],
}


def test_heavy_libraries_load_only_when_needed():
    script = f"""
import json, sys
waiting = {HEAVY!r}
for step in {list(STEPS)!r}:
    exec(step)
    print(json.dumps(sorted(waiting & set(sys.modules))))
    waiting -= set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert dict(zip(STEPS, map(json.loads, done.stdout.splitlines()), strict=True)) == STEPS
