"""Ray's own Jobs client, against a dashboard that is absent, wants a token, or keeps dropping the log's socket."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import pytest
from aiohttp import web
from ray._raylet import AuthenticationTokenLoader
from werkzeug import Response

from tests.servers import serving
from xlm_models.errors import UserError
from xlm_platform import api
from xlm_platform.runtime import job_log, submit

LOG = "".join(f"step {step} ✓\n" for step in range(10))


@pytest.fixture
def token(monkeypatch, tmp_path):
    """Starts with no token anywhere, and gives a function that sets one."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    AuthenticationTokenLoader.instance().reset_cache()
    yield lambda: monkeypatch.setenv("RAY_AUTH_TOKEN", "a-token")
    AuthenticationTokenLoader.instance().reset_cache()


class Dashboard:
    """Each connection to the log sends it from its start up to some length, and then ends in some way."""

    def __init__(self, connections):
        self.connections = list(connections)
        self.outages = 0

    async def version(self, _):
        return web.json_response({"ray_version": "2.61.0"})

    async def job(self, _):
        if self.outages:
            self.outages -= 1
            return web.Response(status=502)
        status = "RUNNING" if self.connections else "FAILED"
        details = {"type": "SUBMISSION", "submission_id": "job", "entrypoint": "", "start_time": 0}
        return web.json_response(details | {"status": status, "driver_exit_code": 3})

    async def log(self, _):
        return web.json_response({"logs": LOG})

    async def tail(self, request):
        length, ending = self.connections.pop(0)
        if ending == "refused":
            return web.Response(status=502)
        connection = web.WebSocketResponse()
        await connection.prepare(request)
        piece = 4 + len(self.connections)  # Each connection cuts the text elsewhere.
        for start in range(0, length, piece):
            await connection.send_str(LOG[:length][start : start + piece])
        if ending == "silent":
            await connection.receive()
        if ending in ("dropped", "away"):
            request.transport.close()
        self.outages = {"away": 3, "gone": 1000}.get(ending, 0)
        return connection

    @contextmanager
    def running(self):
        application = web.Application()
        application.router.add_get("/api/version", self.version)
        application.router.add_get("/api/jobs/job", self.job)
        application.router.add_get("/api/jobs/job/logs", self.log)
        application.router.add_get("/api/jobs/job/logs/tail", self.tail)
        runner, loop = web.AppRunner(application), asyncio.new_event_loop()
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def hasty(monkeypatch, token):
    token()
    monkeypatch.setattr(submit, "_RECONNECT_SECONDS", 0.001)
    monkeypatch.setattr(job_log, "_QUIET_SECONDS", 1)


def test_the_log_arrives_once_and_whole_through_every_kind_of_drop_and_past_any_proxy(hasty, proxy):
    connections = [(13, "dropped"), (0, "refused"), (7, "dropped"), (30, "away"), (41, "closed"), (50, "silent")]
    written = []
    with Dashboard([*connections, (77, "dropped")]).running() as address:
        job = api.jobs(address).follow("job", written.append)
    assert ("".join(written), job.exit_code, proxy) == (LOG, 3, [])
    assert written[-1] == LOG[77:]  # All the rest came as it was written, and not at the end.


def test_following_gives_up_on_a_dashboard_that_stays_away(hasty, monkeypatch):
    monkeypatch.setattr(submit, "_RECONNECTS", 3)
    with Dashboard([(5, "gone")]).running() as address, pytest.raises(UserError, match="502"):
        api.jobs(address).follow("job", len)


def test_a_reader_that_has_left_is_not_taken_for_a_drop(hasty):
    def closed_pipe(_):
        raise BrokenPipeError

    with Dashboard([(20, "closed")] * 2).running() as address, pytest.raises(BrokenPipeError):
        api.jobs(address).follow("job", closed_pipe)


def test_with_no_cluster_the_token_is_not_blamed(token):
    with socket.socket() as ours:  # Bound and not listening, so a connection is refused.
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Cannot reach Ray"):
            api.jobs(f"http://127.0.0.1:{ours.getsockname()[1]}")


@pytest.mark.parametrize(("status", "message"), [(401, "wants its token"), (200, "uses no token"), (404, "not be Ray")])
def test_with_no_token_the_server_decides_the_message(token, status, message):
    with serving(Response(status=status)) as address, pytest.raises(UserError, match=message):
        api.jobs(f"http://{address}")
