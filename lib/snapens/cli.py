"""The `snapens` command. Each subcommand imports what it needs, so that help and errors are quick."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from snapens import __version__
from snapens.errors import SnapensError


def _run_jobs_locally(jobs: Any, workers: int = 1) -> list[str | None]:
    from snapens.launch.local import run_locally

    return run_locally(jobs, workers)


def _run_study(arguments: argparse.Namespace) -> int:
    from snapens.files import BUNDLED
    from snapens.launch.jobs import get_job_status
    from snapens.launch.study import run_study, write_report
    from snapens.studies import plan_jobs, read_study

    local_quick = Path("params/quick.yaml")
    path = arguments.study or (local_quick if local_quick.exists() else BUNDLED / local_quick)
    output_directory = arguments.out or Path("runs") / path.stem
    runner = partial(_run_jobs_locally, workers=arguments.jobs or 1)
    if arguments.slurm and not arguments.dry_run:  # before the data, which may take minutes to download
        from snapens.launch.slurm import SlurmOptions, run_on_slurm

        log_directory = output_directory.absolute() / "slurm"
        options = SlurmOptions(
            log_directory,
            arguments.partition,
            arguments.gpus,
            arguments.cpus,
            arguments.memory.upper(),
            arguments.time,
            arguments.jobs,
        )
        runner = partial(run_on_slurm, options=options)
    jobs = plan_jobs(read_study(path, arguments.parameter), output_directory, download=not arguments.dry_run)
    if arguments.dry_run:
        print("\n".join(f"{get_job_status(job):<10} {job.run.folder}" for job in jobs))
        return 0
    failures = run_study(jobs, output_directory, runner)
    print(write_report(output_directory))
    if failures:
        raise SnapensError(f"{failures} of {len(jobs)} runs failed, and the report lacks them.")
    return 0


def _write_report(arguments: argparse.Namespace) -> int:
    from snapens.launch.study import rescore_runs, write_report

    failures = rescore_runs(arguments.directory, _run_jobs_locally)
    print(write_report(arguments.directory))
    return 1 if failures else 0


def _combine_members(arguments: argparse.Namespace) -> int:
    from snapens.prediction_files.command import combine_members

    combine_members(arguments)
    return 0


def _predict_images(arguments: argparse.Namespace) -> int:
    from snapens.files import format_csv
    from snapens.own_model.images import predict_images

    print(format_csv(predict_images(arguments.run, arguments.images, arguments.last, arguments.early_exit)), end="")
    return 0


def _publish_runs(arguments: argparse.Namespace) -> int:
    from snapens.report.publishing import publish_runs

    print("\n".join(str(run.folder) for run in publish_runs(arguments.directory, arguments.results, arguments.logits)))
    return 0


def _init_project(arguments: argparse.Namespace) -> int:
    from snapens.files import copy_bundled

    print("\n".join(map(str, copy_bundled(arguments.directory))))
    return 0


def _make_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return parse_integer


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="snapens", description="Train, combine and report on snapshot ensembles.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(action: Callable[[argparse.Namespace], int], name: str, summary: str) -> Callable[..., Any]:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser.add_argument

    add = add_command(
        _run_study, "run", "Train and score a study's runs, resuming where it stopped, and write its report."
    )
    add("study", nargs="?", type=_parse_path, help="a YAML file (default: the quick study, on digits)")
    add("-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="for all runs")
    add("--out", type=_parse_path, metavar="DIR", help="default: runs/<the study file's name>")
    add("--jobs", type=_make_integer_parser(1), metavar="N", help="runs at a time (default: 1; with --slurm, all)")
    add("--dry-run", action="store_true", help="list each run and its status, and train nothing")
    add("--slurm", action="store_true", help="submit the runs as a job array, and wait for them")
    add("--partition", help="with --slurm")
    add("--gpus", type=_make_integer_parser(0), default=0, metavar="N", help="per Slurm job: 0 or 1 (default: 0)")
    add("--cpus", type=_make_integer_parser(1), default=2, metavar="N", help="per Slurm job (default: 2)")
    add("--memory", default="8G", help="per Slurm job (default: 8G)")
    add(
        "--time",
        type=_make_integer_parser(2),
        default=240,
        metavar="MINUTES",
        help="until a job is requeued (default: 240)",
    )

    add = add_command(_write_report, "report", "Write DIR/report.html from the finished runs in DIR, without training.")
    add("directory", type=_parse_path, metavar="DIR")

    add = add_command(
        _combine_members, "combine", "Compare the ensemblers on runs or prediction files, or write a blend."
    )
    add("members", nargs="+", type=_parse_path, metavar="MEMBER", help="a run directory, or a .npy, .npz or CSV file")
    add("--labels", type=_parse_path, metavar="FILE", help="the true classes, if no member holds them")
    add("--scores", type=_parse_path, metavar="FILE.csv", help="also write every fold's scores here")
    add("--logits", action="store_true", help="files that do not hold probabilities hold logits")
    add("--last", action="store_true", help="take only the last snapshot of each run directory")
    add("--methods", nargs="+", metavar="NAME", help="default: all")
    add("--splits", type=int, metavar="N", help="folds, 1 to 20 (default: 20, or 5 for a large input)")
    add("--columns", nargs="+", metavar="NAME", help="the columns that hold predictions")
    add("--label-column", metavar="NAME", help="the column that holds the true classes")
    add("--id-column", metavar="NAME", help="the column that rows are joined on")
    add("--apply", nargs="+", type=_parse_path, metavar="FILE", help="new predictions of the same members, in order")
    add("--output", type=_parse_path, metavar="FILE", help="write the blend here, as CSV or .npy")

    add = add_command(_predict_images, "predict", "Classify images with a run's ensemble, as CSV on standard output.")
    add("run", type=_parse_path, metavar="RUN")
    add("images", nargs="+", type=_parse_path, metavar="IMAGE_OR_DIRECTORY")
    add("--last", type=_make_integer_parser(1), metavar="K", help="use only the last K snapshots")
    add("--early-exit", action="store_true", help="skip earlier snapshots once a prediction is settled")

    add = add_command(_publish_runs, "publish", "Copy the small part of a study's finished runs, for version control.")
    add("directory", type=_parse_path, metavar="DIR")
    add("results", type=_parse_path, metavar="RESULTS", help="such as results/cpu")
    add("--logits", action="store_true", help="add the test predictions, at one byte per probability")

    add = add_command(_init_project, "init", "Copy the notebooks and study files into DIR.")
    add("directory", type=_parse_path, metavar="DIR")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    namespace = _build_parser().parse_args(arguments)
    handlers = {stop: signal.signal(stop, signal.default_int_handler) for stop in (signal.SIGINT, signal.SIGTERM)}
    try:
        return int(namespace.action(namespace))
    except SnapensError as error:
        print(f"snapens: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("snapens: out of memory. Use fewer or smaller inputs.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nsnapens: stopped. Run the same command again to resume.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `snapens predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"snapens: {error}", file=sys.stderr)
        return 1
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
