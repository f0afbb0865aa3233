"""Runs the named benchmarks, or all of them, on one thread, and prints Markdown tables."""

import os
import pkgutil
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Table

# Set before NumPy and JAX load.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


def print_table(table: Table) -> None:
    def format_cell(cell: object) -> str:
        if isinstance(cell, float):
            return f"{cell:.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
        return str(cell)

    rows = [list(map(format_cell, row)) for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    print(f"### {table.title}\n")
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths, strict=False)), "|")
    print(f"\n{table.note}\n" if table.note else "", flush=True)


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    known = [
        each.name for each in modules if each.name not in ("__main__", "harness") and not each.ispkg
    ]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no benchmark {unknown.pop()!r}; choose from {', '.join(known)}")
    for name in sys.argv[1:] or known:
        for table in import_module(f"benchmarks.{name}").run():
            print_table(table)


if __name__ == "__main__":
    main()
