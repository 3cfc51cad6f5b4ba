"""MLflow: one run's records, and the UI. Nothing here calls any address but the tracking server's."""

import copy
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import xlm_models
from xlm_models.errors import UserError
from xlm_models.tokenizers import Kind
from xlm_platform.console import note
from xlm_platform.storage import SQLITE, Location, without_secrets

# MLflow reads these when it is imported, which is why this module imports it late.
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_LOGGING_LEVEL": "ERROR"}
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}  # Its own retries hold a call for four minutes.
_RETRY_SECONDS = 30
_MODEL_REQUIREMENTS = ("torch", "numpy", "pyarrow", "safetensors", "sentencepiece", "protobuf")


def tracking_uri(storage: Location, configured: str | None) -> str:
    if uri := configured or os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if not storage.is_local:
        raise UserError(
            f"MLflow's database cannot live on {storage}. Set tracking.uri to a server or to sqlite:///FILE."
        )
    return f"{SQLITE}{storage.path}/mlflow.db"


def metric_name(code: str) -> str:
    """MLflow refuses names such as sr@latin, which becomes sr.x40.latin. Distinct codes stay distinct."""
    return re.sub(r"[^\w-]", lambda match: f".x{ord(match[0]):02x}.", code)


class Tracker:
    """An MLflow run, new or reopened, that is closed with the right status when the `with` block ends."""

    def __init__(self, uri: str, storage: Location, experiment: str, name: str, run_id: str | None) -> None:
        for variable, value in (_QUIET | _IMPATIENT).items():
            os.environ.setdefault(variable, value)
        from mlflow import MlflowClient, MlflowException

        try:
            self.client = MlflowClient(uri)
            found = self._find(run_id) if run_id else None
            self.run = found or self.client.create_run(self._experiment(uri, storage, experiment), run_name=name)
        except (MlflowException, ImportError) as error:  # A database may lack its driver.
            raise UserError(without_secrets(f"Cannot use MLflow at {uri}: {error}\nCheck tracking.uri.")) from None
        self._open()

    def _open(self) -> None:
        self.run_id, self.experiment_id = self.run.info.run_id, self.run.info.experiment_id
        self.client.update_run(self.run_id, "RUNNING")
        self._last_step = {metric.key: metric.step for metric in self.run.data.to_proto().metrics}
        self._waiting: deque[Callable[[], object]] = deque()
        self._retry_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close("FINISHED" if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED")

    def child(self, key: str, name: str) -> "Tracker":
        """The nested run with that key, new or reopened. If MLflow is away, one that records nothing."""
        from mlflow import MlflowException

        child = copy.copy(self)
        try:
            found = self._children(f"tags.trial = '{key}'")
            tags = {"mlflow.parentRunId": self.run_id, "trial": key}
            child.run = found[0] if found else self.client.create_run(self.experiment_id, tags=tags, run_name=name)
            child._open()
        except MlflowException:
            child._waiting = deque(maxlen=0)
        return child

    def close_children(self, statuses: Mapping[str, str]) -> None:
        """Those that are still open, by their keys."""

        def close() -> None:
            for run in self._children("attributes.status = 'RUNNING'"):
                self.client.set_terminated(run.info.run_id, statuses.get(run.data.tags.get("trial"), "KILLED"))

        self._send(close)

    def _children(self, condition: str) -> list[Any]:
        return self.client.search_runs(
            [self.experiment_id], f"tags.mlflow.parentRunId = '{self.run_id}' AND {condition}"
        )

    def close(self, status: str, reason: str | None = None) -> None:
        self._retry_at = 0.0
        if reason:
            self._send(lambda: self.client.set_tag(self.run_id, "reason", without_secrets(reason)[:2000]))
        self._send(lambda: self.client.set_terminated(self.run_id, status))
        if self._waiting:
            note(f"MLflow missed the last {len(self._waiting):,} records. The checkpoints are whole.")

    def parameters(self, values: Mapping[str, Any]) -> None:
        """MLflow's parameters cannot change, so a reopened run keeps those that it has."""
        from mlflow.entities import Param

        new = [
            Param(key, without_secrets(str(value))) for key, value in values.items() if key not in self.run.data.params
        ]
        self._send(lambda: self.client.log_batch(self.run_id, params=new))

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Steps that a resumed run does again are left out, or the charts would hold them twice."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        new = [Metric(key, value, now, step) for key, value in values.items() if step > self._last_step.get(key, -1)]
        self._send(lambda: self.client.log_batch(self.run_id, metrics=new))

    def files(self, name: str, write: Callable[[Path], None]) -> None:
        """What `write` puts into a folder becomes the run's artifacts under `name`."""

        def log() -> None:
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder))
                self.client.log_artifacts(self.run_id, folder, name)

        self._send(log)

    def json(self, folder: str, name: str, content: Any) -> None:
        self._send(lambda: self.client.log_text(self.run_id, json.dumps(content, indent=1), f"{folder}/{name}"))

    def checkpoint(self, location: str, step: int) -> None:
        """By reference: a logged model whose `uri` tag says where the checkpoint lies."""
        tags = {"uri": location, "step": str(step), "mlflow.model.isExternal": "true"}
        self._send(lambda: self._log_model(f"checkpoint-{step}", step, tags, None))

    def model(self, step: int, width: int, vocabulary: Kind, export: Callable[[Path], None]) -> None:
        """The Hugging Face folder that `export` writes, as a pyfunc model with the code that runs it and no pickle."""

        def log() -> None:
            query = f"source_run_id = '{self.run_id}' AND name = 'model' AND tags.step = '{step}' AND status = 'READY'"
            if self.client.search_logged_models([self.experiment_id], query):
                return
            with tempfile.TemporaryDirectory() as folder:
                export(Path(folder, "huggingface"))
                _save_pyfunc(Path(folder, "huggingface"), width, vocabulary, Path(folder, "model"))
                self._log_model("model", step, {"step": str(step)}, Path(folder, "model"))

        self._send(log)

    def _log_model(self, name: str, step: int, tags: dict[str, str], folder: Path | None) -> None:
        from mlflow.entities import LoggedModelOutput

        model_id = self.client.create_logged_model(self.experiment_id, name, self.run_id, tags).model_id
        if folder:
            self.client.log_model_artifacts(model_id, str(folder))
        self.client.finalize_logged_model(model_id, "READY")
        self.client.log_outputs(self.run_id, [LoggedModelOutput(model_id, step)])

    def _send(self, call: Callable[[], object]) -> None:
        """Calls go out in order. One that fails waits for a later try, so that tracking never ends a run."""
        from mlflow import MlflowException

        self._waiting.append(call)
        while self._waiting and time.monotonic() >= self._retry_at:
            try:
                self._waiting[0]()
            except (MlflowException, OSError, UserError) as error:
                # A refusal would only be repeated.
                passing = isinstance(error, MlflowException) and error.get_http_status_code() >= 500
                outcome = "missed a record, to be sent again" if passing else "refused a record"
                note(without_secrets(f"MLflow {outcome}: {str(error)[:200]}"))
                if passing:
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
                    return
            self._waiting.popleft()

    def _find(self, run_id: str) -> Any:
        """None if the run was deleted or is in another store."""
        from mlflow import MlflowException

        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _experiment(self, uri: str, storage: Location, name: str) -> str:
        if found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage != "active":
                raise UserError(f"MLflow's experiment {name} was deleted. Restore it, or set tracking.experiment.")
            return found.experiment_id
        artifacts = None if uri.startswith("http") else (storage / "mlflow-artifacts").name  # A server has its own.
        return self.client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})


def _save_pyfunc(exported: Path, width: int, vocabulary: Kind, target: Path) -> None:
    import mlflow.pyfunc
    import numpy as np
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec

    from xlm_models.tokenizers.bpe import PACKAGES

    warnings.filterwarnings("ignore", ".*An input example was not provided")  # The signature is given.
    mlflow.pyfunc.save_model(
        str(target),
        loader_module="xlm_models.inference",
        data_path=str(exported),
        code_paths=[str(Path(xlm_models.__file__).parent)],
        pip_requirements=[
            f"{name}=={version(name).partition('+')[0]}"
            for name in (*_MODEL_REQUIREMENTS, *(PACKAGES if vocabulary == "bpe" else ()))
        ],
        signature=ModelSignature(
            Schema([ColSpec("string")]),
            Schema([TensorSpec(np.dtype("float32"), (-1, width))]),
            ParamSchema(
                [
                    ParamSpec("layer", "long", -1),
                    ParamSpec("truncate", "boolean", False),
                    ParamSpec("lang", "string", ""),
                ]
            ),
        ),
    )


def serve_ui(uri: str, port: int, on_ready: Callable[[str], object]) -> None:
    """Run MLflow's UI on loopback until this process is interrupted."""
    if uri.startswith("http"):
        on_ready(uri)
        return
    if uri.startswith(SQLITE) and not Path(uri.removeprefix(SQLITE)).exists():
        raise UserError(
            f"There is no MLflow database at {uri.removeprefix(SQLITE)}. Give the job file or its storage folder."
        )
    if _listening(port):
        raise UserError(f"Port {port} is in use. Choose another with --port.")
    # The URI may hold a password, which a command line would show to every user of the machine.
    variables = _QUIET | os.environ | {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        server = subprocess.Popen(command, env=variables, cwd=folder, stdout=log, stderr=log, start_new_session=True)
        try:
            while server.poll() is None and not _listening(port):
                time.sleep(0.2)
            if server.poll() is None:
                on_ready(f"http://127.0.0.1:{port}")
            server.wait()
            raise RuntimeError(without_secrets(f"MLflow's server stopped:\n{Path(log.name).read_text()[-2000:]}"))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # Its own group: the server and the worker that it started.
            server.wait()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
