"""What is refused before a download, and `pull`, `list` and `rm`, against a hub on loopback."""

import fcntl
import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from chat_folder import write_chat_folder
from mock_hub import REPO, MockHub


@pytest.fixture(scope="module")
def published(bitmill, tmp_path_factory):
    """The files of a model in safetensors, and of the same in two GGUF formats."""
    folder = tmp_path_factory.mktemp("published")
    write_chat_folder(folder)
    for mix in ("Q4_0", "Q8_0"):
        bitmill("quantize", folder, folder / f"m-{mix}.gguf", "--format", mix, "-t", 1)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    hub = MockHub()
    hub.files = dict(published)
    hub.adopt(monkeypatch, tmp_path / "hf")
    yield hub
    hub.close()


def large_gguf(path, architecture):
    """A header of a megabyte, and 16 of weights."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("general.description", "x" * 1_000_000)
    writer.add_tensor("token_embd.weight", np.zeros((2048, 2048), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


@pytest.mark.parametrize(
    "command", [["pull", REPO], ["run", REPO, "-p", "Hi"], ["quantize", REPO, "out", "--format", "Q8_0"]]
)
@pytest.mark.parametrize(
    ("change", "cause"),
    [({"model_type": "finch"}, "finch"), ({"quantization_config": {"quant_method": "finch"}}, "finch")],
)
def test_a_config_is_refused_before_the_weights(bitmill, hub, tmp_path, command, change, cause):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    assert cause in bitmill.error(*command, cwd=tmp_path)
    assert hub.bytes_sent == 0


@pytest.mark.parametrize("ranges", [True, False])
def test_a_gguf_family_is_refused_from_its_header(bitmill, hub, tmp_path, ranges):
    hub.files = {"m.gguf": large_gguf(tmp_path / "m.gguf", "finch")}
    if not ranges:
        hub.faults["storage"] = [lambda handler: handler.reply(200, hub.files["m.gguf"])] * 2
    assert "finch" in bitmill.error("pull", REPO)
    assert len(hub.sent_to("storage")) == 2
    assert hub.bytes_sent <= 1 << 20
    assert not list(tmp_path.glob("hf/hub/*/blobs/*"))


def test_a_gguf_format_is_refused_from_its_header(bitmill, hub, tmp_path):
    known, unknown = (b"blk.0.ffn_up.weight" + struct.pack("<IQQI", 2, 64, 64, kind) for kind in (8, 999))
    hub.files = {"m.gguf": hub.files["m-Q8_0.gguf"].replace(known, unknown) + bytes(8 << 20)}
    assert "blk.0.ffn_up.weight" in bitmill.error("pull", REPO)
    assert hub.bytes_sent <= 1 << 18


def listed(bitmill):
    return {line.split()[0]: line.split()[1:] for line in bitmill("list").splitlines()}


def test_pull_list_and_rm(bitmill, hub, tmp_path):
    assert listed(bitmill) == {}
    names = [REPO, f"{REPO}:Q4_0", f"{REPO}:Q8_0"]
    paths = [Path(bitmill("pull", name).strip()) for name in names]
    assert paths[1].read_bytes() == hub.files["m-Q4_0.gguf"]
    assert list(listed(bitmill)) == names
    assert listed(bitmill)[REPO] == ["0.2", "MiB"]
    blob = paths[1].resolve()
    bitmill("rm", names[1])
    assert not blob.exists()
    assert list(listed(bitmill)) == [REPO, names[2]]
    assert "not in the cache" in bitmill.error("rm", names[1])
    (paths[0] / "model.safetensors").unlink()
    bitmill("rm", names[2])
    assert listed(bitmill)[REPO][-1] == "incomplete"
    bitmill("rm", f"hf.co/{REPO}")
    assert not list(tmp_path.glob("hf/hub/models*"))


def test_pull_updates_and_fetches_only_what_changed(bitmill, hub):
    first = bitmill("pull", REPO)
    hub.commit, hub.bytes_sent = "d" * 40, 0
    assert bitmill("pull", REPO) == first.replace("c" * 40, hub.commit)
    assert hub.bytes_sent == 0
    hub.close()
    assert "cannot get" in bitmill.error("pull", REPO)


def test_rm_keeps_a_blob_that_another_file_shares(bitmill, hub):
    hub.files["m-Q4_0.gguf"] = hub.files["m-Q8_0.gguf"]
    paths = [Path(bitmill("pull", f"{REPO}:{mix}").strip()) for mix in ("Q4_0", "Q8_0")]
    bitmill("rm", f"{REPO}:Q4_0")
    assert [path.exists() for path in paths] == [False, True]


@pytest.mark.parametrize("name", [REPO, f"{REPO}:Q4_0"])
@pytest.mark.parametrize("moved", ["", "blobs", "blobs/*", "snapshots", "snapshots/*", "snapshots/*/*"])
def test_rm_touches_nothing_outside_the_models_folder(bitmill, hub, tmp_path, name, moved):
    file = Path(bitmill("pull", f"{REPO}:Q4_0").strip())
    inside = next(file.parents[2].glob(moved)) if moved else file.parents[2]
    outside = tmp_path / "outside"
    outside.mkdir()
    (inside.resolve() if inside == file else inside).rename(outside / "moved")
    inside.unlink(missing_ok=True)
    inside.symlink_to(outside / "moved")
    before = sorted(outside.rglob("*"))
    assert bitmill.run("rm", name).returncode in (0, 1)
    assert sorted(outside.rglob("*")) == before


@pytest.mark.parametrize("name", ["", ".", "..", "../hub", "owner/..", "owner", "owner/repo/..", "/", "owner/*"])
def test_rm_takes_only_a_models_name(bitmill, hub, tmp_path, name):
    file = Path(bitmill("pull", f"{REPO}:Q4_0").strip())
    assert bitmill.run("rm", name, cwd=tmp_path / "hf/hub").returncode != 0
    assert file.exists()


def test_rm_leaves_a_download_alone(bitmill, hub, tmp_path):
    file = Path(bitmill("pull", f"{REPO}:Q4_0").strip())
    with next(tmp_path.glob("hf/hub/.locks/*/*.lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "is being downloaded" in bitmill.error("rm", REPO)
    assert file.exists()
