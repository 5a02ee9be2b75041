"""Prints a Markdown table of what tiling costs on published models, from shapes alone."""

import argparse
import re
from pathlib import Path

import jax
import jax.numpy as jnp

import tilepool as tp
from benchmarks.published import MODELS
from tilepool.geometry.sizes import spell_bytes

COLUMNS = ("Model", "From", "Input", "Untiled memory", "`memory`", "Overhead", "Stages")
TABLE_ON_THE_PAGE = re.compile(r"^\| Model \|.*?^Measured with [^\n]*$", re.DOTALL | re.MULTILINE)


def row(name):
    model = MODELS[name]
    apply, weights = model.build(model.large_shape, thin=False)
    x = jax.ShapeDtypeStruct(model.large_shape, jnp.float32)
    untiled = jax.jit(apply).lower(x, weights).compile().memory_analysis().temp_size_in_bytes
    plan = tp.plan_tiles(apply, x, memory=model.memory, args=[weights])
    size = " x ".join(map(str, model.large_shape[1:]))
    cost = f"{plan.overhead:.2f}", str(len(plan.stages))
    return name, model.library, size, spell_bytes(untiled), model.memory, *cost


def lines(names):
    yield f"| {' | '.join(COLUMNS)} |"
    yield "|---|---|---|--:|--:|--:|--:|"
    for name in names:
        yield f"| {' | '.join(row(name))} |"
    yield ""
    yield f"Measured with jax {jax.__version__}, compiling for {jax.devices()[0].device_kind}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--page", type=Path, help="a Markdown file whose table is to be replaced")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"{unknown} is not among {list(MODELS)}")
    if options.page and not TABLE_ON_THE_PAGE.search(options.page.read_text()):
        parser.error(f"{options.page} has no table of models")
    table = []
    for line in lines(options.names or MODELS):
        print(line, flush=True)
        table.append(line)
    if options.page:
        options.page.write_text(TABLE_ON_THE_PAGE.sub("\n".join(table), options.page.read_text()))
