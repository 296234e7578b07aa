"""Time jaxsplines beside its peers, after checking that their answers agree."""

import argparse
import os
import pkgutil

import jax

from benchmarks import jobs, table
from benchmarks.measure import jobs_of
from benchmarks.processes import in_fresh_process, measurements


def main() -> None:
    groups = [module.name for module in pkgutil.iter_modules(jobs.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"any of {', '.join(groups)}; by default, all but gpu"
    )
    parser.add_argument("-k", default="", metavar="TEXT", help="only jobs with TEXT in their name")
    parser.add_argument("--write", action="store_true", help="put the tables in the docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(groups):
        parser.error(f"no such group: {', '.join(unknown)}")
    if arguments.write and arguments.k:
        parser.error("--write replaces whole tables, so it cannot go with -k")

    # Several processes share a GPU, and PyTorch needs room on it too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    on_cpu = in_fresh_process(jax.default_backend) == "cpu"
    for group in arguments.groups or [group for group in groups if group != "gpu"]:
        if arguments.write and on_cpu == (group == "gpu"):
            parser.error(f"the docs' table for {group} belongs to another kind of device")
        names = {i: job.name for i, job in enumerate(jobs_of(group)) if arguments.k in job.name}
        results = measurements([(group, i, x64) for i in names for x64 in (True, False)], on_cpu)
        lines, ratios = [], {}
        for name, wide, narrow in zip(names.values(), results, results, strict=True):
            lines.append(table.rows(name, wide, narrow))
            ratios[lines[-1]] = min(wide.peers.values(), default=0) / wide.warm
            print(lines[-1] if lines[1:] else f"\n{table.HEADER}\n{lines[0]}", flush=True)
        if arguments.write:
            if group == "survey":
                lines.sort(key=ratios.get)
                group += f"_JAX_{'.'.join(jax.__version__.split('.')[:2])}"
            table.write(group, "\n".join([table.HEADER, *lines, "", table.caption(wide.device)]))


if __name__ == "__main__":
    main()
