"""Runs fedval's commands as a user does, each time in a new process."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

FEDVAL = str(Path(sys.executable).with_name("fedval"))


def seconds_of(*arguments):
    start = time.perf_counter()
    subprocess.run([FEDVAL, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def analysed(mode, study, sites, out, *, repeats=1):
    """The last run.json, with the medians of its `seconds` and of the whole command's (`whole`)."""
    options = [each for name, path in sites.items() for each in ("--site", f"{name}={path}")]
    runs = []
    for _ in range(repeats):
        whole = seconds_of(mode, study, "--out", out, *options)
        runs.append(json.loads((out / "run.json").read_text()) | {"whole": whole})
    medians = {key: statistics.median(run[key] for run in runs) for key in ("seconds", "whole")}
    return runs[-1] | medians


def write_csv(rows, path):
    pyarrow.csv.write_csv(pa.Table.from_pandas(rows, preserve_index=False), path)
    return path


def site_files(by_site, folder):
    folder.mkdir()
    return {name: write_csv(rows, folder / f"{name}.csv") for name, rows in by_site.items()}


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")
