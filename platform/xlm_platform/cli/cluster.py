"""The commands for clusters: `xlm submit`, `xlm jobs` and `xlm cluster`."""

import shlex
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from xlm_platform import api
from xlm_platform.cli import tables
from xlm_platform.cli.options import JobFile, Json, Overrides, example, print_result
from xlm_platform.output.console import note
from xlm_platform.runtime.submit import RayJob

app = typer.Typer()
jobs = typer.Typer(help="List, follow and stop a cluster's jobs.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(jobs, name="jobs")

Address = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ray's dashboard. Default: RAY_API_SERVER_ADDRESS, else port 8265 here."),
]
JobId = Annotated[str, typer.Argument(metavar="JOB_ID")]
Port = Annotated[int, typer.Option(min=1, max=65535)]


def _show_id(job: RayJob) -> None:
    print(job.job_id)


def _show(job: RayJob) -> None:
    print(job.job_id, job.status)


@app.command(epilog=example("xlm submit --address http://127.0.0.1:8265 train job.yaml storage=s3://bucket/xlm"))
def submit(
    command: Annotated[str, typer.Argument(metavar="COMMAND", help="prepare, train, tune or finetune.")],
    job: JobFile,
    overrides: Overrides = None,
    address: Address = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not follow its log.")] = False,
    as_json: Json = False,
) -> None:
    """Run a command as a Ray job, and exit with its status."""
    sent = api.submit(command, job, overrides or (), address)
    if not detach:
        note(f"Submitted {sent.job_id}. Ctrl-C leaves it running, and `xlm jobs stop {sent.job_id}` ends it.")
        sent = api.jobs(address).follow(sent.job_id)
    print_result(sent, as_json, _show_id if detach else _show)
    raise typer.Exit(sent.exit_code or 0)


@jobs.command("list", epilog=example("xlm jobs list --json"))
def list_jobs(address: Address = None, as_json: Json = False) -> None:
    """Show each job, the oldest first."""
    titles = ["job_id", "status", "command", "name", "started"]
    print_result(
        api.jobs(address).list(),
        as_json,
        lambda found: tables.table(titles, ([getattr(job, title) for title in titles] for job in found)),
    )


@jobs.command(epilog=example("xlm jobs logs xlm-train-1a2b3c4d --follow"))
def logs(
    job_id: JobId,
    address: Address = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it ends, and exit with its status.")
    ] = False,
) -> None:
    """Print a job's log."""
    if follow:
        raise typer.Exit(api.jobs(address).follow(job_id, lambda text: print(text, end="", flush=True)).exit_code or 0)
    sys.stdout.write(api.jobs(address).logs(job_id))


@jobs.command(epilog=example("xlm jobs stop xlm-train-1a2b3c4d"))
def stop(job_id: JobId, address: Address = None, as_json: Json = False) -> None:
    """Stop a job. Pretraining saves first. Submitting any job again resumes it."""
    print_result(api.jobs(address).stop(job_id), as_json, _show)


@app.command(epilog=example("xlm cluster --nodes 2"))
def cluster(
    nodes: Annotated[int, typer.Option(min=1, max=16, help="Beside the head. They share this machine's cores.")] = 2,
    folder: Annotated[Path, typer.Option(help="For Ray's token and MLflow's data.")] = Path("xlm-cluster"),
    port: Port = 8265,
    mlflow_port: Port = 5000,
) -> None:
    """Run several nodes and an MLflow server on this machine."""
    from xlm_platform.runtime.local_cluster import local_cluster

    with local_cluster(folder, nodes, port, mlflow_port) as running:
        note("The cluster is up. To use it, paste this into another shell:")
        print(*(f"export {name}={shlex.quote(value)}" for name, value in running.exports.items()), sep="\n", flush=True)
        threading.Event().wait()
