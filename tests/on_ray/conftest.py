import pytest

from xlm_platform.runtime.session import Runtime
from xlm_platform.storage.location import Location


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One embedded Ray, which the product's functions find running and use."""
    with Runtime(Location.of(tmp_path_factory.mktemp("cluster"))) as runtime:
        runtime.start()
        yield runtime
