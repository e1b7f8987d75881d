"""Every tiny case of the selftest as printed MSL, under ASan and UBSan. `make metal` runs this."""

import pytest
from metal_stand_in import OnStandIn, needs_stand_in
from model_zoo import make_example

pytestmark = needs_stand_in


def test_every_case(tmp_path):
    kernels = OnStandIn(tmp_path, sanitize=True).selftest("")
    assert kernels == {path.name.split("-")[0] for path in tmp_path.glob("*.metal")}


@pytest.mark.parametrize(("family", "kind"), [("qwen3", "mlx"), ("mixtral", "Q4_K_M")])
def test_a_model(tmp_path, family, kind):
    example = make_example(tmp_path, family, kind)
    metal = OnStandIn(tmp_path, sanitize=True)
    example.check(metal, "metal")
    example.check(metal, "metal", "--chunk", 1, length=3)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("read_beyond", "heap-buffer-overflow"),
        ("read_askew", "misaligned address"),
        ("skipped_barrier", "threads diverge"),
    ],
)
def test_a_planted_fault_is_noticed(tmp_path, fault, report):
    result = OnStandIn(tmp_path, sanitize=True, fault=fault).run(
        "selftest", "--device", "metal", "--filter", "matmul/IQ4_XS/m1/n40/"
    )
    assert result.returncode != 0
    assert report in result.stderr.decode()
