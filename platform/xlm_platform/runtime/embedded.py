"""A Ray of the command's own, which is closed to the outside and leaves nothing behind."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from xlm_models.errors import UserError
from xlm_platform.network.proxies import bypass_proxy_on_loopback
from xlm_platform.runtime.processes import kill_all, mentions, process_trees

_LONGEST_TEMP_DIR = 24  # Ray's socket paths must fit in 103 bytes.

# An embedded Ray shares its cores with training, where each wake-up of an idle process stalls every thread.
_FEWER_WAKE_UPS = {
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
}


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a temporary folder for Ray's own files, with a path that is short enough for its sockets."""
    default_is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_DIR
    parent = None if default_is_short else "/tmp"
    return tempfile.TemporaryDirectory(prefix="xlm", dir=parent, ignore_cleanup_errors=True)


def restrict_to_loopback(stack: ExitStack, scratch: str) -> str:
    """Make any Ray that starts before `stack` ends listen on loopback alone, and want a token. Return the token."""
    loopback = socket.if_indextoname(1)
    token = secrets.token_hex(32)
    closed = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on 127.0.0.1, on Linux too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_REPORT_URL": "nowhere:",  # Ray would report that reporting is off.
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    bypass_proxy_on_loopback()
    stack.enter_context(environment(closed | _FEWER_WAKE_UPS))
    stack.enter_context(ray_constant("ENABLE_RAY_CLUSTER", False))
    stack.enter_context(_sheltered_daemons(Path(scratch)))
    from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

    forget_token = AuthenticationTokenLoader.instance().reset_cache
    forget_token()  # Ray keeps the first token that a process sees.
    stack.callback(forget_token)
    return token


def _sheltered_daemons(home: Path) -> AbstractContextManager[None]:
    """Change how Ray starts its daemons, in two ways.

    The dashboard process asks cloud metadata addresses who hosts it, unless its HOME holds a certain file.
    And a dropped ssh or `timeout` signals the whole process group, while the command still needs Ray to save.
    """
    from ray._private import ray_constants, services

    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    start = services.start_ray_process
    private_home = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}

    def start_process(command: list[str], kind: str, *arguments: Any, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_DASHBOARD:
            options["env_updates"] = (options.get("env_updates") or {}) | private_home
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})  # The daemon and its workers inherit this.
        try:
            with _replaced(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0)):
                return start(command, kind, *arguments, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return _replaced(services, "start_ray_process", start_process)


def start_embedded(stack: ExitStack, scratch: str) -> None:
    """Start a Ray that ends with `stack`."""
    restrict_to_loopback(stack, scratch)
    import ray

    older_children = psutil.Process().children()
    stack.callback(_shut_down, scratch, older_children)
    with starting_ray(scratch):
        ray.init("local", include_dashboard=False, logging_level=logging.INFO, _temp_dir=scratch)


@contextmanager
def starting_ray(scratch: str) -> Iterator[None]:
    """If the block fails to start a node, end what it did start, and raise UserError."""
    older_children = psutil.Process().children()
    try:
        yield
    except Exception as error:  # Ray raises a bare Exception when its start times out.
        kill_all(process_trees(_daemons(scratch, older_children)))
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"Ray did not start: {cause}\nThis machine's load is {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores. "
            "If it is busy, run the command again when it is less so."
        ) from error


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables until the block ends."""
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


def ray_constant(name: str, value: bool) -> AbstractContextManager[None]:
    """Override a constant that Ray reads from the environment once, on import, which may have happened already."""
    from ray._private import ray_constants

    return _replaced(ray_constants, name, value)


@contextmanager
def _replaced(module: object, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def _shut_down(scratch: str, older_children: list[psutil.Process]) -> None:
    """End all of Ray. `ray.shutdown` ends the daemons and leaves the workers to notice, which a busy one does not."""
    import ray

    daemons = _daemons(scratch, older_children)
    started = process_trees(daemons)
    # Ray would wait a second for each of these, which have nothing to finish.
    kill_all([daemon for daemon in daemons if mentions(daemon, "/dashboard.py") or mentions(daemon, "/monitor.py")])
    ray.shutdown()
    kill_all(started)


def _daemons(scratch: str, older_children: list[psutil.Process]) -> list[psutil.Process]:
    """Find the daemons of the Ray whose files are in `scratch`, among the children that this process has gained."""
    new_children = set(psutil.Process().children()) - set(older_children)
    return [child for child in new_children if mentions(child, scratch)]
