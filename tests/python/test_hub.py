"""Downloads, against a hub that the tests start on loopback."""

import contextlib
import json
import os
import pty
import resource
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from mock_hub import REPO, MockHub
from stored import write_gguf

WEIGHTS = safetensors.numpy.save({"w": np.random.default_rng(0).random((300, 1000), np.float32)})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub()
    hub.files = {"config.json": b'{"model_type": "x"}', "tokenizer.json": b"{}", "model.safetensors": WEIGHTS}
    hub.adopt(monkeypatch, tmp_path / "hf")
    yield hub
    hub.close()


@pytest.fixture
def fetch(bitmill, hub):
    return lambda name=REPO: Path(json.loads(bitmill("inspect", name, "--json"))["path"])


def status(code, **headers):
    return lambda handler: handler.reply(code, b"no", {name.replace("_", "-"): text for name, text in headers.items()})


def assert_whole(folder):
    assert (folder / "model.safetensors").read_bytes() == WEIGHTS
    assert not list(folder.parents[1].glob("blobs/*.incomplete"))


def python_client(code):
    command = [sys.executable, "-c", f"from huggingface_hub import hf_hub_download as get; {code}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_takes_only_what_is_needed_and_then_needs_no_network(fetch, hub, tmp_path):
    wanted = dict(hub.files)
    hub.files |= {"README.md": b"", "pytorch_model.bin": b"", "consolidated.safetensors": b"", "onnx/model.onnx": b""}
    folder = fetch()
    assert folder == tmp_path / "hf/hub/models--owner--repo/snapshots" / hub.commit
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == wanted
    hub.requests.clear()
    assert fetch() == folder
    assert hub.requests == []


def test_the_cache_is_shared_with_the_python_client(fetch, hub, monkeypatch):
    folder = fetch()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert python_client(f"print(get('{REPO}', 'model.safetensors'))") == str(folder / "model.safetensors")
    for listing in (folder.parents[1] / ".bitmill").iterdir():  # what remains is what that client would have left
        listing.unlink()
    hub.requests.clear()
    assert fetch() == folder
    assert hub.requests == []
    monkeypatch.delenv("HF_HUB_OFFLINE")
    hub.close()
    assert fetch() == folder


def test_offline_without_a_cache(bitmill, hub, monkeypatch):
    hub.close()
    assert f"cannot get {REPO} from {hub.urls['api']}" in bitmill.error("inspect", REPO)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE is set" in bitmill.error("inspect", REPO)


def test_gguf_variants(bitmill, fetch, hub, tmp_path):
    tensors = {name: np.ones(4, np.float32) for name in "ab"}
    single = write_gguf(tmp_path / "single", tensors).read_bytes()
    write_gguf(tmp_path / "m-Q8_0.gguf", tensors, split_max_tensors=1)
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf", "my m.f16.gguf", "mmproj-F16.gguf"]
    hub.files = dict.fromkeys(names, single) | {f"Q8_0/{p.name}": p.read_bytes() for p in tmp_path.glob("*.gguf")}
    assert fetch().name == "m-Q4_K_M.gguf"
    assert fetch(f"{REPO}:F16").name == "my m.f16.gguf"
    assert fetch(f"{REPO}:m-UD-Q4_K_M.gguf").name == "m-UD-Q4_K_M.gguf"
    assert len(list(fetch(f"{REPO}:q8_0").parent.iterdir())) == 2
    message = bitmill.error("inspect", f"{REPO}:Q4_K")
    assert "has no Q4_K file" in message
    assert "m-Q4_K_M" in message


@pytest.mark.parametrize(
    "other", ["mtp-m", "DFlash-m", "Q8_0/eagle3-m", "dspark-m", "MTP/m", "m-mmproj", "m-projector"]
)
def test_what_is_published_beside_a_model_is_never_chosen(bitmill, fetch, hub, tmp_path, other):
    content = write_gguf(tmp_path / "m", {"w": np.ones(4, np.float32)}).read_bytes()
    hub.files = {"long-MTP-UD-Q4_K_XL.gguf": content, f"{other}-Q8_0.gguf": content}
    assert fetch().name == "long-MTP-UD-Q4_K_XL.gguf"
    assert "has no Q8_0 file" in bitmill.error("inspect", f"{REPO}:Q8_0")


def test_addresses(bitmill, fetch, hub, tmp_path):
    content = write_gguf(tmp_path / "m", {"w": np.ones(4, np.float32)}).read_bytes()
    hub.files |= dict.fromkeys(["m-Q4_0.gguf", "big/my m-Q8_0.gguf"], content)
    page = f"https://huggingface.co/{REPO}"
    for name, expected in [
        (f"hf.co/{REPO}", hub.commit),
        (f"hf.co/{REPO}:latest", hub.commit),
        (f"hf.co/{REPO}:Q4_0", "m-Q4_0.gguf"),
        (f"huggingface.co/{REPO}/", hub.commit),
        (f"hf://{REPO}", hub.commit),
        (f"{hub.urls['api']}/{REPO}", hub.commit),
        (f"{page}#usage", hub.commit),
        (f"{page}?show_file_info=m-Q4_0.gguf", "m-Q4_0.gguf"),
        (f"{page}/tree/main", hub.commit),
        (f"{page}/tree/main/big", "my m-Q8_0.gguf"),
        (f"{page}/blob/main/model.safetensors", hub.commit),
        (f"{page}/resolve/main/big/my%20m-Q8_0.gguf?download=true", "my m-Q8_0.gguf"),
    ]:
        assert fetch(name).name == expected, name
    hub.requests.clear()
    assert "only main is fetched" in bitmill.error("inspect", f"{page}/tree/v2")
    assert "not the address of a model" in bitmill.error("inspect", "hf.co/datasets/owner/repo")
    assert "is not on the hub" in bitmill.error("inspect", f"{hub.urls['storage']}/{REPO}")
    assert hub.requests == []


@pytest.mark.parametrize("etag", ['"5f3a-1c"', 'W/"0123456789abcdef0123456789abcdef-7"', "../../../../out", ""])
def test_an_etag_that_is_no_hash(fetch, hub, tmp_path, etag):
    hub.etag = etag
    hub.files |= {"generation_config.json": b'{"a": 1}', "special_tokens_map.json": b'{"b": 2}'}  # of one size
    folder = fetch()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.files
    assert {path.resolve().parent for path in folder.iterdir()} == {folder.parents[1] / "blobs"}


def test_the_files_of_sentence_transformers_come_along(fetch, hub):
    names = ["sentence_bert_config.json", "config_sentence_transformers.json", "2_Pooling/config.json"]
    hub.files |= dict.fromkeys([*names, "onnx/config.json"], b"{}")
    folder = fetch()
    assert all((folder / name).exists() for name in names)
    assert not (folder / "onnx").exists()


def test_the_token_goes_to_the_hub_alone(fetch, hub, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text("made-up\n")
    fetch()
    assert {request.headers.get("Authorization") for request in hub.sent_to("api")} == {"Bearer made-up"}
    assert {request.headers.get("Authorization") for request in hub.sent_to("storage")} == {None}


@pytest.mark.parametrize("form", ["http://{storage}", "http://{api}@{storage}"])
def test_the_token_does_not_follow_a_redirect_of_the_api(fetch, hub, monkeypatch, form):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    elsewhere = form.format(**{role: url.removeprefix("http://") for role, url in hub.urls.items()})
    hub.faults["api"] = [lambda handler: handler.reply(307, headers={"Location": elsewhere + handler.path})]
    hub.faults["storage"] = [lambda handler: handler.api()]
    assert_whole(fetch())
    assert hub.sent_to("storage")[0].path.endswith("/revision/main")
    assert "made-up" not in repr(hub.sent_to("storage"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_https_is_verified_and_never_left(bitmill, hub, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], capture_output=True, check=True)
    monkeypatch.setenv("HF_ENDPOINT", hub.secure("api", certificate, key))
    assert "certificate" in bitmill.error("inspect", REPO)
    assert hub.requests == []
    monkeypatch.setenv("CURL_CA_BUNDLE", str(certificate))
    assert "insecure address" in bitmill.error("inspect", REPO)
    assert hub.sent_to("storage") == []
    hub.secure("storage", certificate, key)
    assert_whole(Path(json.loads(bitmill("inspect", REPO, "--json"))["path"]))


def test_a_name_in_the_progress_bar_is_escaped(bitmill, hub, tmp_path):
    hub.files = {"m\x9b2J.gguf": write_gguf(tmp_path / "m", {"w": np.ones(4, np.float32)}).read_bytes()}
    hub.faults["storage"] = [status(503)]  # the pause is long enough for a bar
    ours, theirs = pty.openpty()
    subprocess.run([bitmill.path, "inspect", REPO], stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    shown = os.read(ours, 4096).decode()
    os.close(ours)
    assert "m\\xc2\\x9b2J.gguf" in shown
    assert "\x9b" not in shown


@pytest.mark.parametrize(("token", "advice"), [("", "set HF_TOKEN"), ("made-up", "your token has access")])
def test_a_gated_model_lists_its_files_and_refuses_them(bitmill, hub, monkeypatch, token, advice):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.faults["api"] = [lambda handler: handler.api(), status(403 if token else 401, X_Error_Code="GatedRepo")]
    message = bitmill.error("inspect", REPO)
    assert f"accept its terms at {hub.urls['api']}/{REPO}" in message
    assert advice in message
    assert "made-up" not in message


@pytest.mark.parametrize("header", [{"Retry_After": 1}, {"RateLimit": '"pages";r=7;t=900, "api"; r=0; t=1'}])
def test_waits_as_long_as_it_is_asked_to(fetch, hub, header):
    times = []
    hub.faults["api"] = [
        lambda handler: (times.append(time.monotonic()), status(429, **header)(handler)),
        lambda handler: (times.append(time.monotonic()), handler.api()),
    ]
    fetch()
    assert times[1] - times[0] >= 1


def test_resumes_after_a_full_disk(bitmill, fetch, hub):
    full = bitmill.error("inspect", REPO, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (7000, 7000)))
    assert "cannot write" in full
    assert_whole(fetch())
    assert hub.sent_to("storage")[-1].headers["Range"] == "bytes=7000-"


def test_retries_and_resumes(fetch, hub):
    hub.faults["api"] = [status(429, Retry_After=0), status(503, Retry_After=0)]
    hub.faults["storage"] = [lambda handler: handler.storage(cut_at=1000), status(500, Retry_After=0)]
    assert_whole(fetch())
    assert [request.headers.get("Range") for request in hub.sent_to("storage")] == [None, "bytes=1000-", "bytes=1000-"]


def test_a_server_that_ignores_ranges(fetch, hub):
    hub.faults["storage"] = [lambda handler: handler.storage(cut_at=1000), lambda handler: handler.reply(200, WEIGHTS)]
    assert_whole(fetch())
    assert len(hub.sent_to("storage")) == 2


@pytest.mark.parametrize("damaged", [False, True])
def test_resumes_after_a_kill(bitmill, fetch, hub, tmp_path, damaged):
    killed = threading.Event()
    hub.faults["storage"] = [lambda handler: (handler.storage(cut_at=5000), killed.wait(60))]
    with subprocess.Popen([bitmill.path, "inspect", REPO]) as process:
        while not (
            partial := [
                p for p in tmp_path.rglob("*.incomplete") if hub.sent_to("storage") and p.stat().st_size == 5000
            ]
        ):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    killed.set()
    if damaged:
        partial[0].write_bytes(bytes(5000))
    assert_whole(fetch())
    ranges = [request.headers.get("Range") for request in hub.sent_to("storage")]
    assert ranges == [None, "bytes=5000-"] + [None] * damaged


def test_several_at_once_download_once(fetch, hub):
    hub.faults["storage"] = [lambda handler: (time.sleep(0.5), handler.storage())]
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(fetch, [REPO] * 3))
    assert_whole(folder)
    assert len(hub.sent_to("storage")) == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (WEIGHTS[:-1] + b"\xff", "size and hash"),
        (WEIGHTS[:-1], "size and hash"),
        (WEIGHTS + b"?", "runs past its size"),
    ],
    ids=["changed", "short", "long"],
)
def test_wrong_content_is_not_kept(bitmill, fetch, hub, tmp_path, body, cause):
    hub.faults["storage"] = [lambda handler: handler.reply(200, body)] * 2
    assert cause in bitmill.error("inspect", REPO)
    assert not list(tmp_path.rglob("model.safetensors"))
    hub.faults["storage"].clear()
    assert_whole(fetch())


def described_as(size, digest):
    """Answers the question about the first file, which follows the listing."""
    return [lambda handler: handler.api(), status(302, X_Linked_Size=size, X_Linked_ETag=digest)]


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        (described_as("many", "0" * 64), "could not be checked"),
        (described_as(2**62, "0" * 64), "make room"),
        (described_as(19, "0" * 40), "size and hash"),
    ],
)
def test_a_wrong_description(bitmill, hub, tmp_path, faults, cause):
    hub.faults["api"] = list(faults)
    assert cause in bitmill.error("inspect", REPO)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 0] == []


def endless(handler, code):
    handler.send_response(code)
    handler.end_headers()
    with contextlib.suppress(OSError):
        while True:
            handler.wfile.write(bytes(1 << 16))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (status(401, X_Error_Code="GatedRepo"), "gated model: accept its terms"),
        (status(404), "owner/repo was not found"),
        (status(503, Retry_After=0), "HTTP 503"),
        (status(429, RateLimit='"api";r=0;t=3000'), "a pause of 3000 s"),
        (status(302, Location="/again"), "redirects more than"),
        (lambda handler: handler.reply(200, b"<html>Sign in</html>"), "HTML page"),
        (lambda handler: handler.reply(200, b'{"sha": "../up", "siblings": []}'), "bad commit id"),
        (lambda handler: handler.reply(200, b'{"sha": "\\u001b[2J", "siblings": []}'), "bad commit id \\x1b[2J"),
        (lambda handler: endless(handler, 404), "was not found"),
        (lambda handler: endless(handler, 200), "does not end"),
    ],
)
def test_refusals(bitmill, hub, fault, cause):
    hub.faults["api"] = [fault] * 20
    assert cause in bitmill.error("inspect", REPO)


def test_names_never_lead_out_of_the_cache(bitmill, hub, tmp_path):
    hub.files = {"../../../../../out.gguf": b"x", f"{tmp_path}/out.gguf": b"x"}
    assert "holds no model" in bitmill.error("inspect", REPO)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["absent", "models/absent.gguf", "../absent", "a/b/c", "a--b/c", "a/b?c"])
def test_a_missing_path_is_not_sent_to_the_hub(bitmill, hub, name):
    assert "does not exist" in bitmill.error("inspect", name)
    assert hub.requests == []
