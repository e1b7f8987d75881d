"""Callbacks, threads, fork and exit. A fault here is a hang or an abort, so each case is a script."""

import os

import pytest
from chat_folder import write_chat_folder
from package import run_script
from program import BUILD

START = """import os, signal, sys, threading, time
import numpy as np
import bitmill

signal.alarm(60)
MESSAGES = [{"role": "user", "content": "Hi"}]
SETTINGS = {"max_tokens": 60, "temperature": 1, "seed": 1, "ignore_end_tokens": True}

def open_model(**options):
    return bitmill.Model(sys.argv[1], **{"device": "cpu", "threads": 2, **options})

def answer(model):
    return model.chat(MESSAGES, **SETTINGS)["content"]

def error_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)

def await_sleep():
    def is_asleep(task):
        return task == str(os.getpid()) or open(f"/proc/self/task/{task}/stat").read().rsplit(")")[-1].split()[0] == "S"
    while not all(map(is_asleep, os.listdir("/proc/self/task"))):
        time.sleep(0.01)

def in_child(body):
    if os.fork() == 0:
        signal.alarm(60)
        print(body())
        sys.exit()
    assert os.wait()[1] == 0
"""
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads Linux's list of threads")


@pytest.fixture(scope="module")
def lines_of(tmp_path_factory):
    write_chat_folder(folder := tmp_path_factory.mktemp("chat"))
    return lambda script: run_script(START + script, folder).splitlines()


def test_a_callback_that_runs_its_model_gets_an_error(lines_of):
    script = """
model = open_model()
expected = answer(model)
for again in [lambda: answer(model), lambda: model.logits([1]), lambda: list(model.generate("Hi"))]:
    print(error_of(lambda: model.chat(MESSAGES, on_part=lambda _: again(), **SETTINGS)))
print(answer(model) == expected)"""
    *errors, unharmed = lines_of(script)
    assert [error.startswith("a callback cannot run the model") for error in errors] == [True] * 3
    assert unharmed == "True"


def test_python_exits_with_an_answer_unread(lines_of):
    script = """
unread = open_model(device="ref", context=10**6).generate("Hi", ignore_end_tokens=True)
print(bool(next(unread)))"""
    assert lines_of(script) == ["True"]


def test_a_slow_reader_gets_all_of_its_answer_after_the_main_thread_has_ended(lines_of):
    script = """
model = open_model()
def read():
    threading.main_thread().join()
    pieces = model.generate(MESSAGES, **SETTINGS)
    first = next(pieces)
    for thread in threading.enumerate():
        if thread.name == "bitmill.generate":
            thread.join()
    print(first + "".join(pieces) == answer(model))
threading.Thread(target=read).start()"""
    assert lines_of(script) == ["True"]


@pytest.mark.parametrize(
    "work",
    [
        "while True: bitmill.softmax(rows); started.set()",
        "model.chat(MESSAGES, ignore_end_tokens=True, on_part=lambda _: started.set())",
        "model.chat(MESSAGES, on_part=lambda _: [(started.set(), time.sleep(0.001)) for _ in range(10**6)])",
        "for _ in model.generate(MESSAGES, ignore_end_tokens=True): started.set()",
    ],
    ids=["op", "chat", "callback", "generate"],
)
def test_python_exits_cleanly_while_a_daemon_thread_works(lines_of, work):
    script = f"""
model, rows, started = open_model(device="ref", context=10**6), np.ones((256, 1024), np.float32), threading.Event()
def work():
    {work}
class Late:
    def __del__(self, sleep=time.sleep):  # frees the GIL once Python ends the threads that ask for it
        sleep(0.2)
sys.modules["late"] = Late()
threading.Thread(target=work, daemon=True).start()
print(started.wait())"""
    assert lines_of(script) == ["True"]


@on_linux
def test_exit_destroys_nothing_that_a_daemon_thread_may_be_using(lines_of):
    script = """
import ctypes
expected = answer(open_model(quantize="Q8_0"))
ctypes.CDLL(None)["__cxa_finalize"](None)  # what `exit` does, with other threads still running
print(answer(open_model(quantize="Q8_0")) == expected, flush=True)
os._exit(0)"""
    assert lines_of(script) == ["True"]


@on_linux
def test_a_child_of_fork_runs_and_frees_its_parents_model(lines_of):
    script = """
model = open_model()
expected = answer(model)
await_sleep()
def use():
    global model
    got, model = answer(model), None
    return got == expected
in_child(use)"""
    assert lines_of(script) == ["True"]


@on_linux
def test_a_child_of_fork_frees_its_parents_context_in_c(lines_of):
    script = f"""
import ctypes
library, context = ctypes.CDLL({str(BUILD / "libbitmill.so")!r}), ctypes.c_void_p()
assert library.bitmill_context_create(b"cpu", 2, ctypes.byref(context)) == 0
await_sleep()
def free():
    library.bitmill_context_free(context)
    return "freed"
in_child(free)"""
    assert lines_of(script) == ["freed"]


def test_a_child_of_fork_is_refused_a_model_that_was_running_or_is_on_a_gpu(lines_of):
    script = """
model, split = open_model(), open_model(device="sim,sim")
started, forked = threading.Event(), threading.Event()
def hold(part):
    started.set()
    forked.wait()
threading.Thread(target=lambda: model.chat(MESSAGES, on_part=hold, **SETTINGS)).start()
started.wait()
in_child(lambda: f"{error_of(lambda: answer(model))}\\n{error_of(lambda: split.logits([1]))}")
forked.set()"""
    running, on_gpu = lines_of(script)
    assert "was running when this process was forked" in running
    assert "on a GPU cannot run in a child" in on_gpu


@on_linux
def test_going_back_to_a_number_of_threads_keeps_no_new_ones(lines_of):
    script = """
for count in [2, 3] * 20:
    bitmill.set_threads(count)
    bitmill.softmax(np.ones((1, 4), np.float32))
    print(len(os.listdir("/proc/self/task")))"""
    counts = list(map(int, lines_of(script)))
    assert counts[-1] == counts[1]
