"""The docs say how many kernels have passed on a GPU in their present form, and a release needs all of them to."""

import pytest
import record_kernels
from kernel_status import PAGE, record_of, require_fresh, row_of

DEVICE = "cuda:0: NVIDIA {}, sm_90a kernels, CUDA 13.0 driver"


def test_the_docs_have_the_present_count(catalogue):
    target, paths = catalogue
    assert len(paths) > 100
    row = row_of(target, [path.stem for path in paths])
    assert row in PAGE.read_text(), "kernels have changed: run python3 scripts/kernel_status.py build/bitmill"


def test_a_changed_kernel_is_counted_and_stops_a_release():
    passed = record_of("sm_80")[1:4]
    require_fresh({"sm_80": passed})
    assert "| 4 | 3 |" in row_of("sm_80", [*passed, "rope-0123456789ab"])
    with pytest.raises(SystemExit, match=r"1 kernels .* sm_80/rope-0123456789ab;"):
        require_fresh({"sm_80": [*passed, "rope-0123456789ab"]})


@pytest.mark.parametrize(
    ("card", "ending", "recorded"),
    [
        ("H200", "", True),
        ("H100 80GB HBM3", "", True),
        ("H100 PCIe", "", False),
        ("GeForce RTX 4090", "", False),
        ("H200", "echo 'skipped a case'", False),
        ("H200", "exit 1", False),
    ],
)
def test_only_a_whole_pass_on_the_right_card_is_recorded(tmp_path, card, ending, recorded):
    program = tmp_path / "bitmill"
    program.write_text(
        f'#!/bin/sh\n[ $1 = kernels ] && exec touch "$5/rope-1.ptx"\necho {DEVICE.format(card)}\n{ending}\n'
    )
    program.chmod(0o755)
    assert (record_kernels.main(str(program), tmp_path / "record") == 0) == recorded
    files = {path.name: path.read_text() for path in tmp_path.glob("record/*")}
    assert files == dict.fromkeys(["sm_80.txt", "sm_90a.txt"] * recorded, f"# {DEVICE.format(card)}\nrope-1\n")
