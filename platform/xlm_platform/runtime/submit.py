"""Send a command to a cluster through the Ray Jobs API, with its resolved job and our code, and manage such jobs."""

import json
import logging
import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import xlm_models
import xlm_platform
from xlm_models.errors import UserError
from xlm_platform.network.proxies import bypass_proxy_on_loopback
from xlm_platform.network.uris import is_uri, scrubbed, without_secrets
from xlm_platform.output.console import note
from xlm_platform.runtime.embedded import environment
from xlm_platform.settings.base import BaseJob
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.load import load
from xlm_platform.settings.pretraining import Job

COMMANDS = ("prepare", "train", "tune", "finetune")
_ADDRESS = "RAY_API_SERVER_ADDRESS"
_SECONDS_TO_SAVE = 600  # After `xlm jobs stop`. Ray's own default is 3.
_RECONNECT_SECONDS = 2.0
_RECONNECTS = 150


class Unreachable(UserError):
    """Ray's dashboard does not answer. It may again in a moment."""


@dataclass(frozen=True)
class RayJob:
    job_id: str
    status: str  # pending, running, succeeded, failed or stopped
    command: str
    name: str
    started: str
    exit_code: int | None  # Once it has ended.

    @classmethod
    def of(cls, details: Any) -> "RayJob":
        status, own = details.status.value.lower(), details.metadata or {}
        code = {"succeeded": 0, "stopped": 130, "failed": max(1, details.driver_exit_code or 1)}.get(status)
        started = datetime.fromtimestamp(details.start_time // 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return cls(details.submission_id, status, own.get("xlm.command", ""), own.get("xlm.name", ""), started, code)


def job_files(command: str, job: str | Path | Mapping[str, Any] | BaseJob, overrides: Sequence[str]) -> dict[str, str]:
    """What goes to the cluster beside the code. Refuses what would be lost there, or seen by its other users."""
    if command not in COMMANDS:
        raise UserError(f"`xlm submit` sends one of {', '.join(COMMANDS)}, and not {command}.")
    schema: Any = FinetuneJob if command == "finetune" else Job
    written = load(schema, job, overrides, resolve=False).storage
    if not (is_uri(written) or Path(written).expanduser().is_absolute()):
        raise UserError(
            f"storage is the relative path {written}, which on a cluster would vanish with the job. "
            "Set it to a bucket, or to the absolute path of a folder that every node shares."
        )
    settings = {"job.yaml": load(schema, job, overrides).model_dump(mode="json", exclude_unset=True)}
    search = settings["job.yaml"].get("search", {})
    for applied in ("scale", "scales"):
        search.pop(applied, None)
    if task := search.get("task"):
        settings["task.yaml"] = load(FinetuneJob, task, ["model.from=trial"]).model_dump(
            mode="json", exclude_unset=True
        )
        search["task"] = "task.yaml"
    if scrubbed(settings) != settings:
        raise UserError(
            "A URI in the job holds a password, which the cluster would store. Take it out, and give the nodes "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        )
    return {name: json.dumps(content, ensure_ascii=False, indent=1) for name, content in settings.items()}


class Jobs:
    """The jobs of the cluster whose dashboard is at `address`. Ray finds its token by itself."""

    def __init__(self, address: str | None = None) -> None:
        self.address = (address or os.environ.get(_ADDRESS) or "http://127.0.0.1:8265").rstrip("/")
        if not re.match(r"https?://", self.address):
            raise UserError("--address should be the URL of Ray's dashboard, such as http://127.0.0.1:8265.")
        from ray.job_submission import JobSubmissionClient

        bypass_proxy_on_loopback()
        with self._plain_words(), environment({_ADDRESS: self.address}):  # Else RAY_ADDRESS would win over ours.
            self.client = JobSubmissionClient(self.address)

    def submit(self, command: str, files: Mapping[str, str]) -> RayJob:
        name = json.loads(files["job.yaml"]).get("name", "run")
        with tempfile.TemporaryDirectory() as folder, self._plain_words(), _without_chatter():
            for file, text in files.items():
                Path(folder, file).write_text(text, encoding="utf-8")
            job_id = self.client.submit_job(
                entrypoint=f"exec python -m xlm_platform {command} job.yaml",
                submission_id=f"xlm-{command}-{uuid.uuid4().hex[:8]}",
                metadata={"xlm.command": command, "xlm.name": name},
                runtime_env={
                    "working_dir": folder,
                    "py_modules": [str(Path(xlm_models.__file__).parent), str(Path(xlm_platform.__file__).parent)],
                    "excludes": ["__pycache__"],
                    "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_SECONDS_TO_SAVE)},
                },
            )
        return self.get(job_id)

    def get(self, job_id: str) -> RayJob:
        with self._plain_words():
            return RayJob.of(self.client.get_job_info(job_id))

    def list(self) -> list[RayJob]:
        with self._plain_words():
            jobs = [RayJob.of(one) for one in self.client.list_jobs() if one.submission_id]
        return sorted(jobs, key=lambda job: job.started)

    def logs(self, job_id: str) -> str:
        with self._plain_words():
            return self.client.get_job_logs(job_id)

    def follow(self, job_id: str, write: Callable[[str], object] | None = None) -> RayJob:
        """Give the log to `write`, by default standard error, until the job ends. Reconnect as needed."""
        from xlm_platform.runtime.job_log import tail_log

        write = write or sys.stderr.write
        self.get(job_id)
        written = 0
        while True:
            for text in tail_log(self.client, job_id, skip=written):
                write(text)
                written += len(text)
            job = self._get_when_reachable(job_id)
            if job.exit_code is not None:
                break
            time.sleep(_RECONNECT_SECONDS)
        rest = ""  # The connection may have dropped just before the end.
        with suppress(UserError):  # The log goes with the node that ran the job.
            rest = self.logs(job_id)[written:]
        if rest:
            write(rest)
        return job

    def stop(self, job_id: str) -> RayJob:
        """Waits while the job saves."""
        with self._plain_words():
            self.client.stop_job(job_id)
        return self.wait(job_id)

    def wait(self, job_id: str) -> RayJob:
        while (job := self.get(job_id)).exit_code is None:
            time.sleep(0.5)
        return job

    def _get_when_reachable(self, job_id: str) -> RayJob:
        for attempt in range(_RECONNECTS):
            with suppress(Unreachable):
                return self.get(job_id)
            if attempt == 0:
                note(f"Ray does not answer. Trying again for {_RECONNECTS * _RECONNECT_SECONDS / 60:.0f} minutes.")
            time.sleep(_RECONNECT_SECONDS)
        return self.get(job_id)

    def _explain_missing_token(self) -> UserError:
        """Ray's client stops for want of a token before it has asked anyone. So ask, without one."""
        import requests

        address = without_secrets(self.address)
        try:
            answer = requests.get(f"{self.address}/api/jobs/", timeout=30)
        except OSError:
            return self._unreachable()
        if answer.status_code in (401, 403):
            return UserError(f"Ray at {address} wants its token. Set RAY_AUTH_TOKEN_PATH to the file that holds it.")
        if answer.ok:
            return UserError(f"The server at {address} uses no token. If it is Ray, set RAY_AUTH_MODE=disabled.")
        return UserError(
            f"The server at {address} answers {answer.status_code}, so it may not be Ray. Check --address."
        )

    def _unreachable(self) -> Unreachable:
        return Unreachable(
            f"Cannot reach Ray at {without_secrets(self.address)}. Check --address, or start a cluster with "
            "`xlm cluster`. Jobs that run there go on."
        )

    @contextmanager
    def _plain_words(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise self._explain_missing_token() from None
        except OSError:
            raise self._unreachable() from None
        except RuntimeError as error:
            from_a_gateway = re.search(r"status code 50[234]", str(error))
            kind = Unreachable if from_a_gateway else UserError
            raise kind(without_secrets(f"Ray at {self.address} says: {str(error).strip().splitlines()[-1]}")) from None


@contextmanager
def _without_chatter() -> Iterator[None]:
    """Several of Ray's loggers tell of each folder that they upload."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        yield
    finally:
        logging.disable(before)
