"""Fuzzes the parsers for longer than the tests do, and prints one input for each distinct fault."""

import resource
import sys
import time
import traceback

import click

from tests.support.fuzzing import TARGETS, inputs

SLOW_SECONDS = 1
MEMORY_BYTES = 4 * 2**30


@click.command()
@click.option("--inputs", "count", default=20_000, show_default=True, help="For each target.")
@click.option("--first-seed", default=0, show_default=True)
@click.argument("targets", nargs=-1, type=click.Choice(list(TARGETS)))
def main(count: int, first_seed: int, targets: tuple[str, ...]) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    faults = {}
    for target in targets or TARGETS:
        before, seeds = len(faults), range(first_seed, first_seed + count)
        for seed, text in zip(seeds, inputs(target, seeds), strict=True):
            start = time.process_time()
            try:
                TARGETS[target][0](text)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                own = [each for each in frames if "site-packages" not in each.filename][-1]
                place = f"{target}: {type(error).__name__} at {own.filename}:{own.lineno}"
                faults.setdefault(place, f"seed {seed}: {str(error)[:200]!a}\n  {text[:300]!a}")
            if (seconds := time.process_time() - start) > SLOW_SECONDS:
                faults.setdefault(f"{target}: slow", f"seed {seed}: {seconds:.1f} s")
        click.echo(f"{target}: {count:,} inputs, {len(faults) - before} faults")
    for place, example in faults.items():
        click.echo(f"{place}\n  {example}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
