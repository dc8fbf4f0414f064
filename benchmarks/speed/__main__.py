"""Times lorabake beside a plain copy and other tools, as whole processes in one run; see docs/performance.md."""

import argparse
import shlex
import shutil
import sys
import time
from pathlib import Path

from . import chart, report, session, timing
from .catalogue import Workload, catalogue
from .inputs import Inputs
from .peers import EXPORT, QUANTIZE, Bench
from .results import Results

START_UP = "start-up"


def parse_arguments() -> argparse.Namespace:
    names = [START_UP, *catalogue()]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(names)}; by default all")
    add("--cache", type=Path, default=timing.ROOT / "build" / "speed", help="where the inputs are kept: 20 GB for all")
    add("--no-peers", action="store_true", help="only lorabake and the copy")
    add("--runs", type=int, help="of lorabake and of the copy; by default 1 to 5, by workload")
    add("--results", type=Path, help="the JSON file, saved after each step; default: results.json in the cache")
    add("--resume", action="store_true", help="keep that file's rows, and run the named or else the missing ones")
    add("--chart", type=Path, help="draw the results here, as SVG or PNG")
    add("--prepare", action="store_true", help="only make the inputs, and print lorabake's command lines")
    add("--tiny", action="store_true", help="sizes that only show whether everything runs")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(names):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    if not (options.no_peers or options.prepare or all(map(shutil.which, (EXPORT, QUANTIZE)))):
        parser.error(f"{EXPORT} and {QUANTIZE} must be on the PATH; or pass --no-peers")
    options.cache = options.cache.resolve()
    options.results = options.results or options.cache / "results.json"
    return options


def prepare(bench: Bench, workload: Workload, with_peers: bool) -> None:
    session.input_paths(bench, workload)
    for peer in workload.peers if with_peers else ():
        peer.files(bench, workload)


def measure(bench: Bench, name: str, workload: Workload, results: Results, options: argparse.Namespace) -> str:
    """Adds to the results, and returns a line on what it found."""
    if name == START_UP:
        results.start_up = session.measure_start_up(bench, workload, options.runs)
        return ", ".join(f"{what} {1000 * seconds:.0f} ms" for what, seconds in results.start_up.items())
    peak = max(results.machine["multiply_adds"].values())
    row = results.rows[name] = session.measure(bench, workload, peak, options.runs)
    for peer in () if options.no_peers else workload.peers:
        results.save(options.results)
        row.peers |= peer.measure(bench, name, workload)
    leads = [f"{row.lead_over(peer):.1f}× {peer}" for peer in row.peers]
    return ", ".join([f"{row.lorabake.seconds:.2f} s", f"{row.over_floor:.2f}× the floor", *leads])


def measure_all(bench: Bench, chosen: dict[str, Workload], results: Results, options: argparse.Namespace) -> None:
    started = time.perf_counter()
    for name, workload in chosen.items():
        results.failures.pop(name, None)
        try:
            line = measure(bench, name, workload, results, options)
        except RuntimeError as error:
            line = results.failures[name] = str(error)
        results.save(options.results)
        print(f"[{time.perf_counter() - started:3.0f} s] {name}: {line}", file=sys.stderr)
    shutil.rmtree(bench.scratch, ignore_errors=True)


def main() -> int:
    options = parse_arguments()
    bench, workloads = Bench(Inputs(options.cache), options.tiny), catalogue(options.tiny)
    workloads = {START_UP: workloads["tokenizer"], **workloads}
    earlier = Results.load(options.results) if options.resume else None
    done = {*earlier.rows, *([START_UP] if earlier.start_up else [])} - set(earlier.failures) if earlier else set()
    chosen = {name: workloads[name] for name in options.workloads or workloads if options.workloads or name not in done}
    for name, workload in chosen.items():
        prepare(bench, workload, not options.no_peers and name != START_UP)
        if options.prepare and name != START_UP:
            print(f"{name}: {shlex.join(map(str, session.merge_command(bench, workload)))}")
    if options.prepare:
        return 0
    results = earlier or Results(session.describe_machine(options.tiny))
    measure_all(bench, chosen, results, options)
    results.rows = {name: results.rows[name] for name in workloads if name in results.rows}
    print(report.markdown(results))
    if options.chart:
        chart.draw(results, options.chart)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
