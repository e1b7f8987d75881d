"""The chat page, in Chromium."""

import shutil

import pytest
from chat_folder import CALLING, write_reciter
from serving import COMPLETIONS, PATIENCE, Server, message, response_on
from tiny_vision import Seer, data_url, noise, saved

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script> [a](javascript:document.title=3)'
ANSWER = f"## Rye\n\n**Bold** and `<b>`, {HOSTILE}\n\n1. one\n   - two\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n"
ANSWER += "```html\n<i>x</i>\n```\n![pixel](https://other.example/p.png)"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    opened = browser.new_page()
    opened.set_default_timeout(PATIENCE * 250)
    yield opened
    opened.close()


def reciting(folder, script):
    folder.mkdir()
    write_reciter(folder, script)
    (folder / "chat_template.jinja").write_text(CALLING)
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return folder


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def await_end(page):
    page.locator(".assistant").wait_for(state="attached")
    page.get_by_role("button", name="Stop").wait_for(state="hidden")


def tick_at_each_token(page, milliseconds):
    page.add_init_script(f"{{ let now = 0; performance.now = () => (now += {milliseconds}); }}")


def test_an_answer_is_markdown_and_never_html(page, tmp_path):
    first = reciting(tmp_path / "first", "Hello")
    second = reciting(tmp_path / "second", f"<think> / Hm <hr>. / </think> / {ANSWER}")
    with Server(first, second, "--api-key", "sesame", "-c", 512) as server:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        tick_at_each_token(page, milliseconds=20)
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Tab")
        page.get_by_label("Model").select_option("second")
        send(page, HOSTILE)
        await_end(page)

        assert page.locator(".user").inner_text() == HOSTILE
        answer = page.locator(".assistant")
        assert HOSTILE in answer.inner_text()
        shown = {"h3": "Rye", "strong": "Bold", "p code": "<b>", "ol ul li": "two", "td >> nth=1": "2"}
        assert {key: answer.locator(key).inner_text() for key in shown} == shown
        assert answer.locator("pre code").inner_text() == "<i>x</i>"
        assert page.locator("main :is(img, script, hr, b, i, a[href^=javascript])").count() == 0
        assert answer.locator("small").inner_text() == "5 tokens · 50.0 tokens/s"
        assert "Hm" not in answer.inner_text()
        page.get_by_text("Reasoning").click()
        assert "Hm <hr>." in answer.inner_text()
        assert page.title() == "bitmill"
        assert all(url.startswith(server.url) for url in urls)


def test_an_answer_that_comes_at_once_shows_no_speed(page, tmp_path):
    with Server(reciting(tmp_path / "m", "One / , / two")) as server:
        tick_at_each_token(page, milliseconds=0.1)
        page.goto(server.url)
        page.locator("option").wait_for(state="attached")
        send(page, "Count")
        await_end(page)
        assert page.locator(".assistant small").inner_text() == "4 tokens"


def test_stop_ends_the_request_and_an_error_gives_the_question_back(page, tmp_path):
    endless = reciting(tmp_path / "endless", "on  / and  / on ")
    with Server(endless, "-c", 1 << 16, "--parallel", 1, "--speculate", "off", device="ref") as server:
        page.goto(server.url)
        page.locator("option").wait_for(state="attached")
        send(page, "Go")
        page.get_by_text("on and on").wait_for()
        page.get_by_role("button", name="Stop").click()
        page.get_by_text("stopped").wait_for()
        assert server.await_idle()["generated_tokens_total"] < 60_000
        send(page, question := "x " * (1 << 15))
        page.get_by_text("prompt is too long").wait_for()
        assert page.get_by_label("Message").input_value() == question


def test_a_question_waits_in_the_queue(page, tmp_path):
    endless = message(COMPLETIONS, {"prompt": "x", "max_tokens": -1, "ignore_eos": True})
    with Server(reciting(tmp_path / "m", "Hello"), "-c", 1 << 17, "--parallel", 1, "--idle-timeout", 2) as server:
        page.goto(server.url)
        page.locator("option").wait_for(state="attached")
        with server.connect(endless):
            server.await_metrics({"sequences_running": 1})
            send(page, "Hi")
            server.await_metrics({"sequences_waiting": 1})
            with server.connect(message(COMPLETIONS, {"prompt": "x", "stream": True})) as later:
                assert response_on(later).readline() == b": keep-alive\n"  # so the page has had one too
        await_end(page)
        assert "Hello" in page.locator(".assistant").inner_text()


def test_images_go_with_a_question_and_any_that_the_browser_reads_will_do(page, tmp_path):
    folder = Seer(tmp_path, "qwen3_vl").path
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "min_new_tokens": 3}')
    files = {"a.png": saved(noise(32, 32)), "b.gif": saved(noise(40, 32), "GIF"), "c.png": b"no image"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with Server(folder, device="ref") as server:
        page.goto(server.url)
        page.locator("option").wait_for(state="attached")
        page.locator("#files").set_input_files([tmp_path / name for name in files])
        page.get_by_text("c.png is not an image").wait_for()
        with page.expect_request("**/completions") as sent:
            send(page, "Which?")
        await_end(page)
        first, second, text = sent.value.post_data_json["messages"][0]["content"]
        assert first["image_url"]["url"] == data_url(files["a.png"])
        assert second["image_url"]["url"].startswith("data:image/jpeg;base64,")
        assert text == {"type": "text", "text": "Which?"}
        assert (page.locator(".user img").count(), page.locator("#attached img").count()) == (2, 0)
