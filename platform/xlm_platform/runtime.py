"""Start or join Ray, quietly, and run work on it."""

import logging
import os
import pickle
import re
import secrets
import site
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, Self, TextIO, TypeVar

import psutil

from xlm_models.errors import UserError
from xlm_platform.console import console, note
from xlm_platform.mapping import Work, tracked
from xlm_platform.storage import Location, without_secrets

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASKS, _TASK_BYTES = 512, 1 << 22
_LONGEST_TEMP_DIR = 24  # Ray's socket paths must fit in 103 bytes.

# Read when Ray is imported or started.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS_SKIP_REGEX": "State API may be temporarily unavailable",  # Each second, with no dashboard.
}
# An embedded Ray shares its cores with training, where each wake-up of an idle process stalls every thread.
_RESTFUL = {
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Runtime:
    """Ray, from the moment that something needs it until the `with` block ends.

    It is the Ray that this process has already, else the cluster in RAY_ADDRESS, else an embedded one.
    """

    def __init__(self, storage: Location) -> None:
        self.storage = storage
        self.embedded = False
        self.log: Path | None = None
        self.scratch = ""  # A local folder for Ray's own files, removed at the end.
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self) -> None:
        if self.log is not None:
            return
        self.storage.make_folder()
        self.log = self._divert_output()
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_DIR else "/tmp"
        self.scratch = self._stack.enter_context(
            tempfile.TemporaryDirectory(None, "xlm", parent, ignore_cleanup_errors=True)
        )
        self._stack.enter_context(environment(_ALWAYS))
        import ray

        if ray.is_initialized():
            return
        # Under `uv run`, Ray would upload the working directory, corpus and all.
        self._stack.enter_context(_ray_constant("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        address = os.environ.get("RAY_ADDRESS", "")
        self.embedded = address in ("", "local")
        doing = "Starting Ray" if self.embedded else f"Joining Ray at {without_secrets(address)}"
        note(f"{doing}; its log is {self.log}")
        if self.embedded:
            self._start_embedded()
        else:
            self._join(address)

    def _divert_output(self) -> Path:
        """Send all that Ray and its workers print to a file, while our console keeps the terminal."""
        folder = Path(self.storage.path, "logs") if self.storage.is_local else Path(tempfile.mkdtemp(prefix="xlm-"))
        folder.mkdir(exist_ok=True)
        path = folder / f"ray-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        file = self._stack.enter_context(path.open("a", buffering=1, encoding="utf-8"))
        console.file = sys.stderr
        self._stack.callback(setattr, console, "file", None)
        _move_ray_loggers(sys.stderr, file)
        self._stack.callback(_move_ray_loggers, file, sys.stderr)
        self._stack.enter_context(redirect_stdout(file))
        self._stack.enter_context(redirect_stderr(file))
        return path

    def _join(self, address: str) -> None:
        if not re.fullmatch(r"auto|[^/]+:\d{1,5}", address):
            raise UserError(
                "RAY_ADDRESS should be `auto` or the head's HOST:PORT, on a machine that is in the cluster."
            )
        import ray

        self._stack.callback(ray.shutdown)
        try:
            if address != "auto":  # Ray would try a head that is down for minutes, in silence.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            ray.init(address)
        except (OSError, ray.exceptions.AuthenticationError) as error:
            raise UserError(
                f"Cannot join Ray at {address}: {error}\nUnset RAY_ADDRESS to use this machine alone."
            ) from None

    def _start_embedded(self) -> None:
        """On loopback, behind a token, and with no request to the outside."""
        loopback = socket.if_indextoname(1)
        closed = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on 127.0.0.1, on Linux too.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_REPORT_URL": "nowhere:",  # Ray would report that reporting is off.
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
        self._stack.enter_context(environment(closed | _RESTFUL))
        self._stack.enter_context(_ray_constant("ENABLE_RAY_CLUSTER", False))
        import ray
        from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

        forget_token = AuthenticationTokenLoader.instance().reset_cache
        forget_token()  # Ray keeps the first token that a process sees.
        self._stack.callback(forget_token)
        # Ray's dashboard process asks cloud metadata addresses who hosts it, unless its HOME holds this file.
        Path(self.scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        home = str(Path.home())
        before = psutil.Process().children()
        self._stack.callback(_shut_down, self.scratch, before)
        with environment({"PYTHONUSERBASE": site.getuserbase(), "HOME": self.scratch}):
            ray.init(
                "local",
                include_dashboard=False,
                logging_level=logging.INFO,
                runtime_env={"env_vars": {"HOME": home}},
                _temp_dir=self.scratch,
            )

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], work: Work) -> Iterator[Result]:
        """`function` of each item, in order, as Ray Data tasks. With no items, Ray is not started."""
        if not items:
            return
        self.start()
        import ray.data

        def task(batch: dict[str, Any]) -> dict[str, list[bytes]]:
            return {"result": [pickle.dumps(_or_mistake(function, pickle.loads(item))) for item in batch["item"]]}

        # Each task costs milliseconds, so thousands of tiny files go in groups.
        most_tasks = max(_TASKS, sum(map(work.size, items)) // _TASK_BYTES if work.size else 0)
        rows = [{"item": pickle.dumps(item)} for item in items]
        dataset = ray.data.from_items(rows, override_num_blocks=min(len(rows), most_tasks)).map_batches(
            task, batch_size=None
        )
        dataset.context.execution_options.preserve_order = True
        dataset.context.execution_no_progress_timeout_s = -1  # One large file is one long task.
        for row in tracked(dataset.iter_rows(), items, work):
            if isinstance(result := pickle.loads(row["result"]), UserError):
                raise result
            yield result


def _move_ray_loggers(source: TextIO, target: TextIO) -> None:
    """Ray's handlers keep the standard error that they found on import."""
    for name in [name for name in logging.root.manager.loggerDict if name.partition(".")[0] == "ray"]:
        for handler in logging.getLogger(name).handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is source:
                handler.setStream(target)


@contextmanager
def _ray_constant(name: str, value: bool) -> Iterator[None]:
    """Ray reads some variables once, on import, which may have happened already."""
    from ray._private import ray_constants

    before = getattr(ray_constants, name)
    setattr(ray_constants, name, value)
    try:
        yield
    finally:
        setattr(ray_constants, name, before)


def _shut_down(scratch: str, older_children: list[psutil.Process]) -> None:
    """`ray.shutdown` ends Ray's daemons and leaves their workers to notice, which a busy one does not."""
    import ray

    started = []
    for child in set(psutil.Process().children()) - set(older_children):
        with suppress(psutil.NoSuchProcess):
            if any(scratch in argument for argument in child.cmdline()):
                started += [child, *child.children(recursive=True)]
    ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, timeout=2)


def _or_mistake(function: Callable[[Item], Result], item: Item) -> Result | UserError:
    """A UserError travels as a value, because Ray would wrap it in a traceback."""
    try:
        return function(item)
    except UserError as error:
        return error
