import pytest

from xlm_models.errors import UserError
from xlm_platform.launch.resources import Workers, choose_workers
from xlm_platform.settings.base import Cluster

LAPTOP, GPU_NODES = [{"CPU": 8}], [{}, {"CPU": 32, "GPU": 4}, {"CPU": 16, "GPU": 4}]


@pytest.mark.parametrize(
    ("wanted", "nodes", "expected"),
    [
        ({}, LAPTOP, Workers(1, 8, False)),
        ({"workers": 3}, LAPTOP, Workers(3, 2, False)),
        ({"workers": 9}, LAPTOP, Workers(9, 0.25, False)),
        ({"workers": [2, 99]}, LAPTOP, Workers(8, 1, False)),
        ({"workers": {"min": 2, "max": 16}}, GPU_NODES, Workers(8, 1, True)),
        ({}, GPU_NODES, Workers(8, 1, True)),
        ({"workers": 3, "device": "cpu"}, GPU_NODES, Workers(3, 16, False)),
    ],
)
def test_workers(wanted, nodes, expected):
    assert choose_workers(Cluster(**wanted), nodes, 256, can_grow=False) == expected


@pytest.mark.parametrize("wanted", [{"device": "gpu"}, {"workers": 100}])
def test_what_this_machine_cannot_give_is_refused(wanted):
    with pytest.raises(UserError, match="this machine has"):
        choose_workers(Cluster(**wanted), LAPTOP, 256, can_grow=False)
