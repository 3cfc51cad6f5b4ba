import socket

import pytest

from xlm_models.errors import UserError
from xlm_platform.runtime.session import Runtime, _LogFile
from xlm_platform.storage.location import Location


@pytest.mark.parametrize(("address", "message"), [("localhost", "HOST:PORT"), ("127.0.0.1:{}", "Cannot join Ray")])
def test_a_wrong_address_is_refused_at_once(tmp_path, monkeypatch, address, message):
    with socket.socket() as ours:  # Bound and not listening, so a connection is refused.
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address.format(ours.getsockname()[1]))
        with pytest.raises(UserError, match=message), Runtime(Location.of(tmp_path)) as runtime:
            runtime.start()


def test_the_log_drops_what_a_full_disk_will_not_take():
    with _LogFile("/dev/full", "a") as log:
        assert log.write(b"a line") == 6
