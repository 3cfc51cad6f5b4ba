"""One command at a time, on disks whose locks are shared, kept to each host, or missing."""

import errno
import fcntl
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from subprocess import PIPE

import pytest

from xlm_models.errors import UserError
from xlm_platform.storage import lease
from xlm_platform.storage.lease import hold_lease, is_held
from xlm_platform.storage.location import Location

OWNER = """
import sys
from xlm_platform.storage import lease
from xlm_platform.storage import location

lease.BEAT_SECONDS = 0.02
with lease.hold_lease(location.Location.of(sys.argv[1])) as held:
    print("held", flush=True)
    for _ in sys.stdin:
        print(held.is_ours(), flush=True)
"""


@contextmanager
def owner_of(folder):
    """Another process, which holds the lease until it is killed."""
    with subprocess.Popen([sys.executable, "-c", OWNER, folder.name], stdin=PIPE, stdout=PIPE, text=True) as owner:
        assert owner.stdout.readline() == "held\n"
        yield owner


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def flock_of_another_host(*_):
    """It knows nothing of the owner's lock."""


@pytest.fixture
def folder(tmp_path):
    return Location.of(tmp_path)


@pytest.mark.parametrize(
    ("flock", "host"), [(no_flock, "other"), (no_flock, socket.gethostname()), (flock_of_another_host, "other")]
)
def test_without_a_shared_lock_the_living_are_respected_and_the_dead_give_way(folder, monkeypatch, flock, host):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    with owner_of(folder) as owner:
        monkeypatch.setattr(lease, "BEAT_SECONDS", 1.0)
        assert is_held(folder)
        with pytest.raises(UserError, match="Another command is at work"), hold_lease(folder):
            pass
        print(file=owner.stdin, flush=True)
        assert owner.stdout.readline() == "True\n"
        owner.kill()
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    assert not is_held(folder)
    with hold_lease(folder) as taken:
        assert taken.is_ours()


def test_on_an_ordinary_disk_nobody_waits(folder, capsys):
    with owner_of(folder) as owner:
        assert is_held(folder)
        owner.kill()
    assert (folder / "lease.json").exists()
    assert not is_held(folder)
    with hold_lease(folder) as taken:
        assert taken.is_ours()
    (folder / "lease.json").write(b'{"version": 1, "owner": "a killed command", "number": 0}')
    assert not is_held(folder)
    assert "Watching" not in capsys.readouterr().err


def test_one_who_is_asking_misleads_nobody(folder, monkeypatch):
    """The first to ask is held up with its lock in hand, until a command has run into that lock."""
    asking, met = threading.Event(), threading.Event()
    flock = fcntl.flock

    def flock_that_holds_up_the_first(file, operation):
        try:
            flock(file, operation)
        except BlockingIOError:
            met.set()
            raise
        if not asking.is_set():
            asking.set()
            assert met.wait(60)

    with hold_lease(folder) as killed:
        pass
    killed.beat(9)
    monkeypatch.setattr(fcntl, "flock", flock_that_holds_up_the_first)
    with ThreadPoolExecutor(1) as thread:
        first_answer = thread.submit(is_held, folder)
        assert asking.wait(60)
        assert not is_held(folder)
        with hold_lease(folder):
            assert met.is_set()
            assert is_held(folder)
        assert not first_answer.result()
