"""Prints a pip constraint for each lower bound in pyproject.toml, which pins it to that bound."""

import re
import tomllib
from pathlib import Path


def floors(pyproject: str) -> list[str]:
    project = tomllib.loads(pyproject)["project"]
    extras = (line for lines in project["optional-dependencies"].values() for line in lines)
    if unbounded := [line for line in project["dependencies"] if ">=" not in line]:
        raise ValueError(f"{unbounded[0]} has no lower bound")
    bounds = (
        re.match(r"([\w.-]+)[^>]*>=\s*([\w.]+)", line)
        for line in (*project["dependencies"], *extras)
    )
    return sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound})


if __name__ == "__main__":
    print(*floors((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")), sep="\n")
