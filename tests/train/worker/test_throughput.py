"""What a run reports of its device."""

import pytest
import torch

from tests.train.helpers import finished
from xlm_models import measure
from xlm_platform.train.events import Progress


def last_progress(job):
    run, events = finished(job)
    return run, [event for event in events if isinstance(event, Progress)][-1]


def test_a_cpu_reports_the_rate_of_its_products_and_no_mfu(small_job):
    run, progress = last_progress(small_job("metered", "train.steps=3"))
    assert "device/mfu" not in progress.speed
    targets = next(run.stream().batches(0)).labels.shape[1]
    flops = progress.tokens_per_second * run.config.flops_per_token(32, targets / 32)
    assert progress.speed["device/tflops"] == pytest.approx(flops / 1e12)


def test_mfu_is_that_rate_as_a_share_of_a_known_peak(small_job, monkeypatch):
    monkeypatch.setattr(measure, "peak_rate", lambda *_: 4e12)
    _, progress = last_progress(small_job("metered-with-a-peak", "train.steps=3"))
    assert progress.speed["device/mfu"] == pytest.approx(progress.speed["device/tflops"] / 4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA RTX A1000", "timed"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "timed"),
    ],
)
def test_a_data_sheet_counts_only_for_that_whole_gpu(monkeypatch, name, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(measure, "matmul_rate", lambda *_: "timed")
    assert measure.peak_rate(torch.device("cuda"), "bf16") == expected
