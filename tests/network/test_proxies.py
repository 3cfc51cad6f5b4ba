"""Loopback traffic takes no proxy. Ray's is checked in test_embedded.py and test_jobs.py."""

import os
from urllib.request import proxy_bypass_environment

import pytest
import requests

from xlm_platform.network.proxies import bypass_proxy_on_loopback
from xlm_platform.storage.location import Location


@pytest.mark.parametrize("server", ["s3", "gcs"])
def test_object_storage_on_loopback_takes_no_proxy(request, server):
    uri = request.getfixturevalue(server)("beside-a-proxy")
    heard = request.getfixturevalue("proxy")
    Location.of(uri).write(b"x")
    assert (Location.of(uri).read(), heard) == (b"x", [])


def test_other_hosts_keep_their_proxy(proxy):
    bypass_proxy_on_loopback()
    assert requests.get("http://elsewhere.invalid/", timeout=30).status_code == 403
    assert proxy == ["GET http://elsewhere.invalid/"]
    for host in ("127.0.0.1", "localhost", "[::1]", "127.0.1.1"):
        assert requests.utils.get_environ_proxies(f"http://{host}:8265") == {}


@pytest.mark.parametrize("name", ["no_proxy", "NO_PROXY"])
def test_what_the_user_listed_stays(proxy, monkeypatch, name):
    monkeypatch.setenv(name, "a.invalid, b.invalid")
    once = bypass_proxy_on_loopback()["no_proxy"]
    bypass_proxy_on_loopback()
    assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == once
    hosts = ("a.invalid", "b.invalid", "127.0.0.1:80", "c.invalid")
    assert [bool(proxy_bypass_environment(host)) for host in hosts] == [True, True, True, False]


def test_a_star_stays_alone(proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    bypass_proxy_on_loopback()
    assert proxy_bypass_environment("c.invalid")
