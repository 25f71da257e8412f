"""By the model of GPU memory, XL/2 and Wan fit the cards that the manual names."""

import pytest

from tests.bench import memory, memory_wan


def test_open_soras_heaviest_buckets_fit_in_80_gb():
    rows = memory.training([("144p", 1, 475), ("1024", 1, 36), ("480p", 102, 3), ("1024", 51, 2), ("2048", 1, 5)])
    assert {bucket: row for bucket, row in rows.items() if not row["fits"]} == {}
    # 1.2e9 parameters at 8 + 12 / 8 bytes, and T5's 4.76e9 and the VAE's 0.39e9 at 2 bytes
    assert rows["144p", 1, 475]["resident_gb"] == pytest.approx(11.4 + 9.5 + 0.8, abs=0.15)


@pytest.mark.parametrize("case", [memory.lora, memory.sampling])
def test_lora_and_sampling_fit_in_24_gb(case):
    row = case()
    assert row["fits"], row


@pytest.mark.parametrize(
    "name, limit, options",
    [
        ("I2V-A14B", 18, dict(offload=True)),
        ("5B", 17, dict(shape=(49, 480, 832), keep_attention=False)),
        ("14B", 80, {}),
    ],
)
def test_wan_fits_with_its_previews_and_a_dry_run_knows_its_step(name, limit, options):
    row = memory_wan.training(name, limit, **options)
    assert row["fits"] and row["dry_run_gb"] == pytest.approx(row["step_gb"], rel=0.05), row
