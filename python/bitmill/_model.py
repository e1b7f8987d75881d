"""The model runner."""

import json
import operator
import os
import threading
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._images import Image, file_of, part_of, with_image_data
from ._stream import stream

Messages: TypeAlias = Sequence[Mapping[str, Any]]


class Prompting(TypedDict, total=False):
    """What shapes a conversation's prompt, as in an OpenAI chat request."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class Generating(TypedDict, total=False):
    """Settings that are left out, or None, come from the checkpoint. Temperature 0 is greedy."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    stop: str | Sequence[str] | None
    ignore_end_tokens: bool
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    lora: str | None


class Chatting(Prompting, Generating, total=False):
    pass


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
        deterministic: bool = False,
        speculate: int | Literal["auto", "off"] = "off",
        draft: str | os.PathLike[str] | None = None,
        lora: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        gpu_memory: int | str | None = None,
    ) -> None:
        guesses = {"auto": -1, "off": 0}.get(speculate) if isinstance(speculate, str) else speculate
        if guesses is None:
            raise ValueError(f"speculate is a number, 'auto' or 'off', not {speculate!r}")
        notes: list[str] = []
        adapters = [lora] if isinstance(lora, str | os.PathLike) else lora or []
        options = (str(device), threads, context, kv_type, quantize or "", chat_template or "")
        steps = (deterministic, guesses, os.fsencode(draft or ""), [os.fsencode(path) for path in adapters])
        callbacks = (progress or (lambda *_: None), notes.append)
        self._model = _native.Model(os.fsencode(model), *options, *steps, str(gpu_memory or ""), *callbacks)
        self._calling_back: int | None = None  # the thread that is within an `on_part`, and so has the model's turn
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
        return self._model.detokenize(ids_of(tokens))

    def chat_prompt(self, messages: Messages, **settings: Unpack[Prompting]) -> list[int]:
        """The tokens that ask for the next answer. Messages are as OpenAI has them, with a "role" and a "content"."""
        return self._model.chat_prompt(request_of(messages, settings))

    def chat(
        self,
        messages: Messages,
        *,
        on_part: Callable[[dict[str, Any]], object] | None = None,
        **settings: Unpack[Chatting],
    ) -> dict[str, Any]:
        """The assistant's next message: its "content", and any "reasoning_content" and "tool_calls".

        `on_part` gets the same as it comes, a piece at a time. It cannot run this model.
        """

        def take(part: str) -> bool:
            if part and on_part:
                self._calling_back = threading.get_ident()
                try:
                    on_part(json.loads(part))
                finally:
                    self._calling_back = None
            return True

        message: dict[str, Any] = json.loads(
            self._model.chat(request_of(messages, settings), options_of(settings), take)
        )
        return message

    def generate(
        self,
        prompt: str | Messages | Sequence[int],
        *,
        raw: bool = False,
        images: Sequence[Image] = (),
        **settings: Unpack[Chatting],
    ) -> Generator[str, None, None]:
        """Yields the answer's text as it comes. Closing or dropping the iterator cancels the rest.

        A string is the user's message, or is continued as it is if `raw` or if the model has no chat template.
        The answer to a message comes without its reasoning, which `chat` gives.
        `images` come before the text of a string.
        """
        if isinstance(prompt, bytes | bytearray | memoryview | Mapping):
            raise TypeError(f"a prompt is a string, or a list of messages or of tokens, not {type(prompt).__name__}")
        if isinstance(images, str | bytes) or (images and (raw or not isinstance(prompt, str))):
            raise TypeError("images are a list, and go with a string that is not raw; a message has its own, as parts")
        if images:
            prompt = [{"role": "user", "content": [*map(part_of, images), {"type": "text", "text": prompt}]}]
        if isinstance(prompt, str):
            is_chat = not raw and self._model.has_chat_template()
            prompt = [{"role": "user", "content": prompt}] if is_chat else self.tokenize(prompt)
        if len(prompt) == 0 or not isinstance(prompt[0], Mapping):
            tokens, options = ids_of(cast(Sequence[int], prompt)), options_of(settings, Generating)
            return stream(lambda on_text: self._model.generate(tokens, options, on_text), self._check_turn)
        request, options = request_of(cast(Messages, prompt), settings), options_of(settings)
        self._model.chat_prompt(request)  # so that a bad conversation raises here, and not at the first `next`
        return stream(
            lambda on_text: self._model.chat(
                request, options, lambda part: on_text(part and json.loads(part)["content"])
            ),
            self._check_turn,
        )

    def _check_turn(self) -> None:
        """`generate` runs the model on another thread, so the library cannot see that this one waits for itself."""
        if self._calling_back == threading.get_ident():
            raise ValueError("a callback cannot run the model that called it; wait until that call has returned")

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """`[len(tokens), vocab_size]`: the logits after each token."""
        out = np.empty((len(tokens), self.vocab_size), np.float32)
        self._model.logits(ids_of(tokens), out)
        return out

    def embed(
        self, texts: Sequence[str], *, truncate: bool = False, dimensions: int | None = None
    ) -> NDArray[np.float32]:
        """A row for each text, pooled and normalised as the checkpoint says. Only an encoder, such as BERT, can.

        `truncate` cuts a long text where the model's own library does. `dimensions` keeps the first so many.
        """
        if isinstance(texts, str):
            raise TypeError("embed takes a list of texts, not one string")
        values = np.frombuffer(self._model.embed(texts, truncate, dimensions or 0), np.float32)
        return values.reshape(len(texts), -1) if len(texts) > 0 else values

    def embed_images(self, images: Sequence[Image]) -> NDArray[np.float32]:
        """CLIP's or SigLIP's row for each image: a path, a file's bytes or a PIL image. Rows have unit length."""
        if isinstance(images, str | bytes):
            raise TypeError("embed_images takes a list of images, not one")
        return np.array(self._model.embed_images(list(map(file_of, images))), np.float32)

    def transcribe(
        self,
        audio: str | os.PathLike[str] | bytes | NDArray[np.floating[Any]],
        *,
        sample_rate: int = 16000,
        language: str | None = None,
        translate: bool = False,
        timestamps: bool = False,
        prompt: str = "",
        temperature: float = 0,
        progress: Callable[[float, float], object] | None = None,
    ) -> dict[str, Any]:
        """Whisper's "text", "language", "duration" and "segments" for a file's path or contents, or for samples.

        Samples are one channel of floats from -1 to 1, at `sample_rate`. Without `timestamps`, up to 30 s are one
        segment. `progress(done, total)` counts seconds of sound.
        """
        sound: NDArray[np.uint8] | NDArray[np.float32]
        if isinstance(audio, str | os.PathLike):
            with open(audio, "rb") as file:
                sound = np.frombuffer(file.read(), np.uint8)
        elif isinstance(audio, bytes):
            sound = np.frombuffer(audio, np.uint8)
        elif np.ndim(audio) == 1 and np.asarray(audio).dtype.kind == "f":
            sound = np.ascontiguousarray(audio, np.float32)
        else:
            raise TypeError("samples must be one channel of floats, from -1 to 1")
        options = (language or "", translate, timestamps, prompt, temperature, progress or (lambda *_: None))
        result: dict[str, Any] = json.loads(self._model.transcribe(sound, sample_rate, *options))
        return result

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """A cross-encoder's logit for each document, in their order. Higher is more relevant."""
        if isinstance(documents, str):
            raise TypeError("rerank takes a list of documents, not one string")
        return np.array(self._model.rerank(query, documents, truncate), np.float32)


def ids_of(tokens: Sequence[int]) -> list[int]:
    if isinstance(tokens, bytes | bytearray | memoryview | Mapping):
        raise TypeError(f"a list of token ids is needed, not {type(tokens).__name__}")
    return list(map(operator.index, tokens))


def request_of(messages: Messages, settings: Mapping[str, object]) -> str:
    messages = list(messages)
    if not all(isinstance(message, Mapping) for message in messages):
        raise TypeError('messages are a list of dicts, each with a "role" and a "content"')
    if unknown := settings.keys() - Chatting.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    prompting = {name: value for name, value in settings.items() if name in Prompting.__annotations__}
    return json.dumps({"messages": list(map(with_image_data, messages)), **prompting})


def options_of(settings: Mapping[str, object], known: type = Chatting) -> _native.GenerateOptions:
    options = _native.GenerateOptions()
    for name, value in settings.items():
        if name not in known.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name == "json_schema" and isinstance(value, Mapping):
            options.json_schema = json.dumps(dict(value))
        elif name in Generating.__annotations__ and value is not None:
            try:
                setattr(options, name, [value] if name == "stop" and isinstance(value, str) else value)
            except TypeError:
                raise ValueError(f"{name} cannot be {value!r}") from None
    return options
