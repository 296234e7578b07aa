"""Time jaxsplines beside its peers, after checking that their answers agree."""

import argparse
import multiprocessing
import os
import pkgutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from benchmarks import jobs, table
from benchmarks.measure import jobs_of, measure


def main() -> None:
    groups = [module.name for module in pkgutil.iter_modules(jobs.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; all by default")
    parser.add_argument("-k", default="", metavar="TEXT", help="only jobs with TEXT in their name")
    parser.add_argument("--write", action="store_true", help="put the tables in the docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(groups):
        parser.error(f"no such group: {', '.join(unknown)}")
    if arguments.write and arguments.k:
        parser.error("--write replaces whole tables, so it cannot go with -k")

    # Leave room on a GPU for PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    on_cpu = _in_fresh_process(jax.default_backend) == "cpu"
    for group in arguments.groups or groups:
        lines, ratios = [], {}
        for index, job in enumerate(jobs_of(group)):
            if arguments.k in job.name and (job.on_cpu if on_cpu else job.on_gpu):
                wide, narrow = (
                    _in_fresh_process(measure, group, index, x64) for x64 in (True, False)
                )
                lines.append(table.rows(job.name, wide, narrow))
                ratios[lines[-1]] = min(wide.peers.values(), default=0) / wide.warm
                print(lines[-1] if lines[1:] else f"\n{table.HEADER}\n{lines[0]}", flush=True)
        if arguments.write and lines:
            section = group if on_cpu else f"{group}_on_a_GPU"
            if group == "survey":
                lines.sort(key=ratios.get)
                section += f"_JAX_{'.'.join(jax.__version__.split('.')[:2])}"
            table.write(section, "\n".join([table.HEADER, *lines, "", table.caption(wide.device)]))


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    main()
