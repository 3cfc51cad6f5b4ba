"""The calls to MLflow for one run and its children. Each may be repeated, and none then records anything twice."""

import functools
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from xlm_models.errors import UserError
from xlm_platform.network.proxies import bypass_proxy_on_loopback
from xlm_platform.network.uris import without_secrets
from xlm_platform.storage.location import Location
from xlm_platform.tracking.database import DamagedDatabase, artifact_location, opening_database

# MLflow reads these when it is imported, which is why this package imports it late.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# Without these, a call to a server that is away takes four minutes.
_FAIL_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


@dataclass(frozen=True)
class _OpenRun:
    """What MLflow has of a run already, so that none of it is sent again."""

    id: str
    experiment: str
    parameters: set[str]
    last_steps: dict[str, int]  # By metric.


def _set_variables() -> None:
    bypass_proxy_on_loopback()
    for variable, value in (QUIET | _FAIL_FAST).items():
        os.environ.setdefault(variable, value)


def warm_up(uri: str) -> None:
    """Import MLflow and make its database, which takes seconds. Errors are left for `RunClient` to report."""
    _set_variables()
    with suppress(Exception):
        _open_client(uri)


def _open_client(uri: str) -> Any:
    from mlflow import MlflowClient

    with opening_database(uri):
        return MlflowClient(uri)


def is_transient(error: Exception) -> bool:
    """Tell whether a call that failed with this error may succeed if it is tried again."""
    from mlflow import MlflowException

    if not isinstance(error, MlflowException):
        return False
    status = error.get_http_status_code()
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500


def is_refusal(error: Exception) -> bool:
    """Tell whether a server has answered that it will not, or cannot ever, do what was asked."""
    from mlflow import MlflowException

    return isinstance(error, MlflowException) and not is_transient(error)


class RunClient:
    """MLflow's client, bound to one run.

    Each method that records something takes first the key of a child run, or None for the run itself. The outbox
    stores the other arguments by position, so their order must stay.
    """

    def __init__(self, uri: str, storage: Location, experiment: str, name: str, run_id: str | None) -> None:
        """Reopen the run `run_id`, or make a new one if there is none or it is gone.

        A new run needs the server now, so that a wrong address shows. A run that is reopened does without it.
        """
        _set_variables()
        from mlflow import MlflowException

        self.uri = uri
        self.run_id = run_id or ""
        self._open_runs: dict[str | None, _OpenRun] = {}
        try:
            if not run_id or not self._exists():
                experiment_id = self._experiment_id(storage, experiment)
                self.run_id = self.client.create_run(experiment_id, run_name=name).info.run_id
        except DamagedDatabase:
            pass  # The outbox says so, and keeps the records.
        except (MlflowException, ImportError) as error:  # A database may lack its driver.
            if run_id is None:
                raise UserError(without_secrets(f"Cannot use MLflow at {uri}: {error}\nCheck tracking.uri.")) from None

    @functools.cached_property
    def client(self) -> Any:
        return _open_client(self.uri)

    def answers(self) -> bool:
        """Tell whether the server is there, and has the run."""
        try:
            return self._exists()
        except Exception:
            return False

    def start(self, child: str | None, name: str) -> None:
        """Mark a run as running. A child run is made first, if it is new."""
        if child and not self._children(f"tags.trial = '{child}'"):
            tags = {"mlflow.parentRunId": self.run_id, "trial": child}
            self.client.create_run(self._run(None).experiment, tags=tags, run_name=name)
        self.client.update_run(self._run(child).id, "RUNNING")

    def end(self, child: str | None, status: str, reason: str | None) -> None:
        if reason:
            self.client.set_tag(self._run(child).id, "reason", reason)
        self.client.set_terminated(self._run(child).id, status)

    def end_children(self, _: None, statuses: dict[str, str]) -> None:
        """End the children that are still running, with the status that is given for their key, or else KILLED."""
        for run in self._children("attributes.status = 'RUNNING'"):
            key = run.data.tags.get("trial")
            self.client.set_terminated(run.info.run_id, statuses.get(key, "KILLED"))

    def log_parameters(self, child: str | None, values: dict[str, str]) -> None:
        """Log the parameters that the run does not have yet. MLflow does not let the others change."""
        from mlflow.entities import Param

        run = self._run(child)
        new = [Param(key, value) for key, value in values.items() if key not in run.parameters]
        self.client.log_batch(run.id, params=new)
        run.parameters.update(values)

    def log_metrics(self, child: str | None, step: int, milliseconds: int, values: dict[str, str]) -> None:
        """Log a step's metrics. A step that is done again after a rollback is left out, or it would show twice."""
        from mlflow.entities import Metric

        run = self._run(child)
        new = [key for key in values if step > run.last_steps.get(key, -1)]
        self.client.log_batch(run.id, metrics=[Metric(key, float(values[key]), milliseconds, step) for key in new])
        run.last_steps.update(dict.fromkeys(new, step))

    def log_files(self, child: str | None, name: str, write: Callable[[Path], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            self.client.log_artifacts(self._run(child).id, folder, name)

    def log_text(self, child: str | None, path: str, text: str) -> None:
        self.client.log_text(self._run(child).id, text, path)

    def log_checkpoint(self, _: None, location: str, step: int) -> None:
        """Log a checkpoint as a model that holds no files, and whose tags say where it lies."""
        tags = {"uri": location, "step": str(step), "pruned": "false", "mlflow.model.isExternal": "true"}
        logged = self._models(f"name = 'checkpoint-{step}' AND status = 'READY'")
        if logged:
            self.client.set_logged_model_tags(logged[0].model_id, tags)
        else:
            self._create_model(f"checkpoint-{step}", step, tags, folder=None)

    def registered_steps(self) -> set[int]:
        """Return the steps of this run's checkpoints and models that are in the model registry."""
        versions = self.client.search_model_versions(f"run_id = '{self.run_id}'")
        registered_ids = {version.model_id or version.source.removeprefix("models:/") for version in versions}
        if not registered_ids:
            return set()
        models = [*self._models("tags.pruned = 'false'"), *self._models("name = 'model'")]
        return {int(model.tags["step"]) for model in models if model.model_id in registered_ids}

    def mark_pruned(self, _: None, steps: list[int]) -> None:
        for model in self._models("tags.pruned = 'false'"):
            if int(model.tags["step"]) in steps:
                self.client.set_logged_model_tags(model.model_id, {"pruned": "true"})

    def log_model(self, _: None, step: int, write: Callable[[Path], None]) -> None:
        """Log the folder that `write` makes as the model of a step, unless that step has one already."""
        if self._models(f"name = 'model' AND tags.step = '{step}' AND status = 'READY'"):
            return
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            write(folder)
            self._create_model("model", step, {"step": str(step)}, folder)

    def _create_model(self, name: str, step: int, tags: dict[str, str], folder: Path | None) -> None:
        from mlflow.entities import LoggedModelOutput

        model_id = self.client.create_logged_model(self._run(None).experiment, name, self.run_id, tags).model_id
        if folder:
            self.client.log_model_artifacts(model_id, str(folder))
        self.client.finalize_logged_model(model_id, "READY")
        self.client.log_outputs(self.run_id, [LoggedModelOutput(model_id, step)])

    def _models(self, condition: str) -> list[Any]:
        """Find this run's logged models that meet a condition, on all pages of the results."""
        experiments = [self._run(None).experiment]
        query = f"source_run_id = '{self.run_id}' AND {condition}"
        page = self.client.search_logged_models(experiments, query)
        models = list(page)
        while page.token:
            page = self.client.search_logged_models(experiments, query, page_token=page.token)
            models += page
        return models

    def _children(self, condition: str) -> list[Any]:
        query = f"tags.mlflow.parentRunId = '{self.run_id}' AND {condition}"
        return self.client.search_runs([self._run(None).experiment], query)

    def _run(self, child: str | None) -> _OpenRun:
        if child not in self._open_runs:
            run = self._children(f"tags.trial = '{child}'")[0] if child else self.client.get_run(self.run_id)
            self._open_runs[child] = _OpenRun(
                id=run.info.run_id,
                experiment=run.info.experiment_id,
                parameters=set(run.data.params),
                last_steps={metric.key: metric.step for metric in run.data.to_proto().metrics},
            )
        return self._open_runs[child]

    def _exists(self) -> bool:
        """Tell whether this store has the run, and it has not been deleted."""
        from mlflow import MlflowException

        try:
            return self.client.get_run(self.run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _experiment_id(self, storage: Location, name: str) -> str:
        """Find the experiment with that name, and make it if there is none."""
        from mlflow import MlflowException

        if not self.client.get_experiment_by_name(name):
            artifacts = None if self.uri.startswith("http") else artifact_location(storage)  # A server has its own.
            try:
                self.client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another command has just made it.
                    raise
        found = self.client.get_experiment_by_name(name)
        if found.lifecycle_stage != "active":
            raise UserError(f"MLflow's experiment {name} was deleted. Restore it, or set tracking.experiment.")
        return found.experiment_id
