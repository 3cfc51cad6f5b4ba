"""What commands use to record a run. No call here waits for MLflow, or fails because of it."""

import copy
import json
import re
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from xlm_models.config import VocabularyKind
from xlm_platform.network.uris import without_secrets
from xlm_platform.output.spreadsheet import as_csv
from xlm_platform.settings.base import BaseJob
from xlm_platform.tracking.client import RunClient
from xlm_platform.tracking.database import follow_move, tracking_uri
from xlm_platform.tracking.outbox import Entry, Outbox
from xlm_platform.tracking.pyfunc import save_pyfunc

MOST_CHARTED = 128  # Languages and pairs. Each point of a chart takes about 300 bytes in MLflow's database.
_LONGEST_PARAMETER = 6000


def metric_name(code: str) -> str:
    """MLflow refuses names such as sr@latin, which becomes sr.x40.latin. Distinct codes stay distinct."""
    return re.sub(r"[^\w-]", lambda match: f".x{ord(match[0]):02x}.", code)


def job_parameters(job: BaseJob) -> dict[str, Any]:
    return {
        key: value
        for key, value in job.flat().items()
        if value not in (None, [], {}) and not key.startswith("tracking.")
    }


def _charted(codes: Sequence[str], wanted: Collection[str]) -> set[str]:
    """Choose the same languages at every step: the wanted ones, and others at even distances in the order of codes."""
    first = [code for code in codes if code in wanted][:MOST_CHARTED]
    others = sorted(set(codes) - set(first))
    count = min(len(others), MOST_CHARTED - len(first))
    return {*first, *(others[number * len(others) // count] for number in range(count))}


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


class Tracker:
    """An MLflow run, new or reopened, that is closed with the right status when the `with` block ends."""

    def __init__(self, job: BaseJob, run_id: str | None = None) -> None:
        follow_move(uri := tracking_uri(job))
        server = RunClient(uri, job.root, job.tracking.experiment, job.name, run_id)
        self.run_id = server.run_id
        self._outbox = Outbox(server, job.folder / "outbox", earlier_id=run_id)
        self._child: str | None = None
        self._post("start", job.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.end("FINISHED" if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED")
        self._outbox.close()

    def _post(self, method: str, *arguments: Any) -> None:
        self._outbox.post(Entry(method, self._child, list(arguments)))

    def flush(self) -> None:
        self._outbox.flush()

    def child(self, key: str, name: str) -> "Tracker":
        """The nested run with that key, new or reopened."""
        child = copy.copy(self)
        child._child = key
        child._post("start", without_secrets(name))
        return child

    def end(self, status: str, reason: str | None = None) -> None:
        self._post("end", status, reason and without_secrets(reason)[:2000])

    def end_children(self, statuses: dict[str, str]) -> None:
        """Those that are still open, by their keys."""
        self._post("end_children", statuses)

    def parameters(self, values: Mapping[str, Any]) -> None:
        """MLflow would cut a long value in silence, so that goes into an artifact, which the parameter names."""
        texts = {key: without_secrets(str(value)) for key, value in values.items()}
        for key, text in texts.items():
            if len(text) > _LONGEST_PARAMETER:
                self._post("text", path := f"parameters/{metric_name(key).replace('.x2e.', '.')}.txt", text)
                texts[key] = f"{text[:200]}… (all of it is in the artifact {path})"
        self._post("parameters", texts)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        exact = {key: repr(float(value)) for key, value in values.items()}  # JSON has no NaN.
        self._post("metrics", step, int(time.time() * 1000), exact)

    def metrics_by_language(
        self, step: int, table: str, values: Mapping[str, Mapping[str, float]], wanted: Collection[str] = ()
    ) -> None:
        """Log each metric in `values` as METRIC/CODE, for the `wanted` languages and others up to MOST_CHARTED.

        With more languages than that, all of them go into the artifact TABLE/step-N.csv.
        """
        codes = list(dict.fromkeys(code for by_code in values.values() for code in by_code))
        charted = _charted(codes, wanted)
        self.metrics(
            step,
            {
                f"{metric}/{metric_name(code)}": value
                for metric, by_code in values.items()
                for code, value in by_code.items()
                if code in charted
            },
        )
        if len(charted) < len(codes):
            rows = [[code, *(_rounded(by_code.get(code)) for by_code in values.values())] for code in codes]
            self._post("text", f"{table}/step-{step:09d}.csv", as_csv([["language", *values], *rows]))

    def files(self, name: str, write: Callable[[Path], None]) -> None:
        """What `write` puts into a folder becomes the run's artifacts under `name`."""
        self._post("files", name, write)

    def json(self, folder: str, name: str, content: Any) -> None:
        self._post("text", f"{folder}/{name}", json.dumps(content, indent=1))

    def checkpoint(self, location: str, step: int) -> None:
        """By reference: a logged model whose `uri` tag says where the checkpoint lies."""
        self._post("checkpoint", location, step)

    def pruned(self, steps: list[int]) -> None:
        self._post("pruned", steps)

    def registered_steps(self) -> set[int]:
        """Ask which checkpoints users have registered. This call alone waits for MLflow, and raises if it fails."""
        return self._outbox.server.registered_steps()

    def model(self, step: int, width: int, vocabulary: VocabularyKind, export: Callable[[Path], None]) -> None:
        """The Hugging Face folder that `export` writes, as a pyfunc model."""

        def write(target: Path) -> None:
            with tempfile.TemporaryDirectory() as folder:
                export(Path(folder, "huggingface"))
                save_pyfunc(Path(folder, "huggingface"), width, vocabulary, target)

        self._post("model", step, write)
