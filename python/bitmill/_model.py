"""The model runner."""

import os
import queue
import threading
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from . import _native

Messages: TypeAlias = Sequence[Mapping[str, str]]
UNREAD_AT_EXIT = 16  # pieces: after the main thread's end, this many unread ones show that nobody will come for them


class Model:
    """A language model from a GGUF file, an MLX or Hugging Face folder, or a hub name, `owner/repo[:Q4_K_M]`.

    Threads may share it. The options are those of the command line. `progress(task, done, total)` counts bytes.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: object = "auto",
        threads: int = 0,
        context: int = 0,
        kv_type: str = "f16",
        quantize: str | None = None,
        chat_template: str | None = None,
        progress: Callable[[str, int, int], object] | None = None,
    ) -> None:
        notes: list[str] = []
        options = (str(device), threads, context, kv_type, quantize or "", chat_template or "")
        self._model = _native.Model(os.fsencode(model), *options, progress or (lambda *_: None), notes.append)
        for note in notes:
            warnings.warn(note, stacklevel=2)

    @property
    def device(self) -> str:
        return self._model.device()

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._model.context()

    @property
    def vocab_size(self) -> int:
        """The width of the logits, which may be more than the tokenizer has tokens."""
        return self._model.vocab_size()

    def tokenize(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, adds the model's BOS or EOS and reads the text of a control token as that token."""
        return self._model.tokenize(text, special)

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Leaves out control tokens."""
        return self._model.detokenize(tokens)

    def chat_prompt(self, messages: Messages) -> list[int]:
        """The tokens that ask for the next answer to messages with a "role" and a "content"."""
        for message in messages:
            if set(message) != {"role", "content"}:
                raise ValueError(f"a message has a role and a content and nothing else, not {list(message)}")
        return self._model.chat_prompt([(message["role"], message["content"]) for message in messages])

    def generate(
        self,
        prompt: str | Messages | Sequence[int],
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        ignore_end_tokens: bool = False,
    ) -> Generator[str, None, None]:
        """Yields the answer's text as it comes. Closing or dropping the iterator cancels the rest.

        A string is the user's message, or is continued as it is if `raw` or if the model has no chat template.
        Sampling settings that are None come from the checkpoint. Temperature 0 is greedy.
        """
        if not isinstance(prompt, str):
            is_chat = len(prompt) > 0 and isinstance(prompt[0], Mapping)
            tokens = self.chat_prompt(cast(Messages, prompt)) if is_chat else list(cast(Sequence[int], prompt))
        elif raw or not self._model.has_chat_template():
            tokens = self.tokenize(prompt)
        else:
            tokens = self.chat_prompt([{"role": "user", "content": prompt}])
        options = _native.generate_options(max_tokens, temperature, top_k, top_p, min_p, seed, ignore_end_tokens)
        return stream(lambda on_text: self._model.generate(tokens, options, on_text))

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """`[len(tokens), vocab_size]`: the logits after each token."""
        out = np.empty((len(tokens), self.vocab_size), np.float32)
        self._model.logits(tokens, out)
        return out

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A row for each text, pooled and normalised as the checkpoint says. Only an encoder, such as BERT, can."""
        if isinstance(texts, str):
            raise TypeError("embed takes a list of texts, not one string")
        return np.array(self._model.embed(texts), np.float32)


def stream(run: Callable[[Callable[[str], bool]], None]) -> Generator[str, None, None]:
    """Turns a callback into an iterator. `run` has a thread that never waits for the reader, so it holds up no one."""
    pieces: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
    closed = False

    def on_text(text: str) -> bool:
        if text:
            pieces.put(text)
        if pieces.qsize() > UNREAD_AT_EXIT and not threading.main_thread().is_alive():
            raise RuntimeError("the answer was left unread while Python was exiting")
        return not closed

    def work() -> None:
        try:
            run(on_text)
            pieces.put(None)
        except BaseException as error:
            pieces.put(error)

    # Not a daemon: Python would end one in the middle of the model's C++.
    threading.Thread(target=work, name="bitmill.generate", daemon=False).start()
    try:
        while (piece := pieces.get()) is not None:
            if isinstance(piece, BaseException):
                raise piece
            yield piece
    finally:
        closed = True
