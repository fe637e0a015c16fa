"""Installs a copy of the package beside this environment's dependencies, and runs it there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
# Root writes anywhere, unless it gives up that power.
WITHOUT_POWER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


def test_every_dependency_has_a_floor_and_a_pin_above_it():
    floors = call(sys.executable, ROOT / "scripts" / "floors.py").stdout
    pinned = "".join(path.read_text() for path in (ROOT / "scripts" / "requirements").iterdir())
    floors, pins = (dict(re.findall(r"(\S+)==([\d.]+)", text)) for text in (floors, pinned))
    assert {"torch", "dask", "pyarrow"} < floors.keys() <= pins.keys()
    assert all(Version(floor) <= Version(pins[name]) for name, floor in floors.items())


def from_wheel(source):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def from_git(source):
    git = ["git", "-C", source, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "a"]):
        call(*git, *command)
    return f"git+{source.as_uri()}"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize(("package", "can_cache"), [(from_wheel, True), (from_git, False)])
def test_a_read_only_install_runs_the_main_job(tmp_path, package, can_cache):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    prefix = WITHOUT_POWER if os.geteuid() == 0 else []
    if prefix and not (shutil.which("setpriv") and subprocess.call([*prefix, "true"]) == 0):
        pytest.skip("cannot make a folder read-only for root")
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "bayesband", source / "bayesband", ignore=unwanted)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package(source))
    assert files_in(site / "bayesband") == files_in(ROOT / "bayesband")

    home.mkdir()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    environment |= {"PYTHONPATH": site, "HOME": home, "MPLCONFIGDIR": matplotlib.get_cachedir()}
    locked = [site] if can_cache else [site, home]
    call("chmod", "-R", "a-w", *locked)
    try:
        job = site / "bin" / "bayesband", "run", "--rounds", 50, "--runs", 2
        done = call(*prefix, *job, cwd=tmp_path, env=environment)
    finally:
        call("chmod", "-R", "u+w", *locked)
    assert "KL-UCB" in done.stdout and done.stderr == ""
    assert {"regret.csv", "regret.png"} <= set(os.listdir(tmp_path / "bayesband-results"))
    assert not list(site.rglob("__pycache__"))
    assert bool(list(home.rglob("*.nbi"))) == can_cache
