// The model runner. Whatever may take long runs without the GIL, and callbacks take it back.
#include "bitmill/model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "base/byte_size.h"
#include "base/error.h"
#include "python/native/bindings.h"
#include "python/native/unlocked.h"

namespace bitmill::python {
namespace {

namespace nb = nanobind;
using Tokens = std::vector<int32_t>;
using WithoutGil = nb::call_guard<Unlocked>;

/// Lets Ctrl-C end a long call from within one of its callbacks.
void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void open_model(Model* self, const nb::bytes& path, const std::string& device, int threads, int64_t context,
                const std::string& kv_type, const std::string& quantize, const std::string& chat_template,
                bool deterministic, int speculate, const nb::bytes& draft, const std::vector<nb::bytes>& lora,
                const std::string& gpu_memory, const nb::callable& on_progress, const nb::callable& on_note) {
  const std::string name(path.c_str(), path.size());
  ModelOptions options{.device = device,
                       .threads = threads,
                       .context = context,
                       .kv_type = kv_type,
                       .quantize = quantize,
                       .chat_template = chat_template,
                       .deterministic = deterministic,
                       .speculate = speculate,
                       .draft = {draft.c_str(), draft.size()},
                       .gpu_memory = gpu_memory.empty() ? 0 : parse_byte_size(gpu_memory)};
  for (const nb::bytes& adapter : lora) options.lora.emplace_back(adapter.c_str(), adapter.size());
  const Unlocked unlocked;
  options.on_progress = [&](std::string_view task, int64_t done, int64_t total) {
    unlocked.with_gil([&] {
      check_signals();
      on_progress(text_of(task), done, total);
    });
  };
  options.on_note = [&](std::string_view note) { unlocked.with_gil([&] { on_note(text_of(note)); }); };
  new (self) Model(name, options);
}

Tokens chat_prompt(const Model& model, const std::string& request) {
  return model.chat_prompt(conversation_from_json(request));
}

/// Messages are JSON: each part that has something, and then the whole.
std::string chat(Model& model, const std::string& request, const GenerateOptions& options,
                 const nb::callable& on_part) {
  const Unlocked unlocked;
  const auto on_reply = [&](const Reply& part) {
    const std::string json = part == Reply() ? "" : to_json({"assistant", part.content, part.reasoning, part.calls});
    return unlocked.with_gil([&] {
      check_signals();
      return nb::cast<bool>(on_part(json));
    });
  };
  return to_json(model.chat(conversation_from_json(request), options, on_reply).message());
}

void generate(Model& model, const Tokens& prompt, const GenerateOptions& options, const nb::callable& on_text) {
  const Unlocked unlocked;
  model.generate(prompt, options, [&](std::string_view text) {
    return unlocked.with_gil([&] { return nb::cast<bool>(on_text(text_of(text))); });
  });
}

void logits(Model& model, const Tokens& tokens, const nb::ndarray<float, nb::c_contig, nb::device::cpu>& out) {
  const int64_t vocab = model.vocab_size();
  if (out.size() != tokens.size() * vocab) fail(ErrorKind::invalid_argument, "logits: the output has the wrong size");
  const Unlocked unlocked;
  model.logits(tokens, [&](int64_t position, std::span<const float> rows) {
    std::ranges::copy(rows, out.data() + position * vocab);
    unlocked.with_gil(check_signals);
  });
}

/// As bytes, since a list of Python's floats would take longer to make than a GPU does to compute them.
nb::bytearray embed(Model& model, const std::vector<std::string>& texts, bool truncate, int64_t dimensions) {
  std::vector<float> all;
  {
    const Unlocked unlocked;
    for (const auto& row : model.embed(texts, {truncate, dimensions})) all.insert(all.end(), row.begin(), row.end());
  }
  return nb::bytearray(all.data(), all.size() * sizeof(float));
}

std::vector<std::vector<float>> embed_images(Model& model, const std::vector<nb::bytes>& images) {
  std::vector<std::string> files;
  for (const nb::bytes& image : images) files.emplace_back(image.c_str(), image.size());
  const Unlocked unlocked;
  return model.embed_images(files);
}

std::vector<float> rerank(Model& model, const std::string& query, const std::vector<std::string>& documents,
                          bool truncate) {
  return model.rerank(query, documents, {truncate});
}

/// `audio` is the bytes of a file, or floats at `rate`. The result is JSON.
std::string transcribe(Model& model, const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& audio, int64_t rate,
                       const std::string& language, bool translate, bool timestamps, const std::string& prompt,
                       float temperature, const nb::callable& on_progress) {
  TranscribeOptions options{language, translate, timestamps, prompt, temperature};
  const Unlocked unlocked;
  options.on_progress = [&, reported = -1.0](double done, double total) mutable {
    unlocked.with_gil([&] {
      check_signals();
      if (std::exchange(reported, done) != done) on_progress(done, total);
    });
  };
  const std::span samples(static_cast<const float*>(audio.data()), audio.nbytes() / sizeof(float));
  const std::string_view file(static_cast<const char*>(audio.data()), audio.nbytes());
  const bool is_file = audio.dtype() == nb::dtype<uint8_t>();
  return format_transcription(is_file ? model.transcribe(file, options) : model.transcribe(samples, rate, options),
                              "json");
}

}  // namespace

void bind_model(nb::module_& m) {
  using O = GenerateOptions;
  const auto optional = nb::arg("value").none();
  nb::class_<O>(m, "GenerateOptions")
      .def(nb::init())
      .def_rw("max_tokens", &O::max_tokens, nb::for_setter(optional))
      .def_rw("min_tokens", &O::min_tokens, nb::for_setter(optional))
      .def_rw("temperature", &O::temperature, nb::for_setter(optional))
      .def_rw("top_k", &O::top_k, nb::for_setter(optional))
      .def_rw("top_p", &O::top_p, nb::for_setter(optional))
      .def_rw("min_p", &O::min_p, nb::for_setter(optional))
      .def_rw("seed", &O::seed, nb::for_setter(optional))
      .def_rw("repetition_penalty", &O::repetition_penalty, nb::for_setter(optional))
      .def_rw("frequency_penalty", &O::frequency_penalty, nb::for_setter(optional))
      .def_rw("presence_penalty", &O::presence_penalty, nb::for_setter(optional))
      .def_rw("ignore_end_tokens", &O::ignore_end_tokens)
      .def_rw("stop", &O::stop)
      .def_rw("json_schema", &O::json_schema)
      .def_rw("lora", &O::lora, nb::for_setter(optional))
      .def_rw("regex", &O::regex)
      .def_rw("grammar", &O::grammar);

  nb::class_<Model>(m, "Model")
      .def("__init__", open_model)
      .def("device", &Model::device)
      .def("context", &Model::context)
      .def("vocab_size", &Model::vocab_size)
      .def("has_chat_template", &Model::has_chat_template)
      .def(
          "tokenize",
          [](const Model& model, const std::string& text, bool special) { return model.tokenize(text, special); },
          WithoutGil())
      .def("detokenize", [](const Model& model, const Tokens& tokens) { return text_of(model.detokenize(tokens)); })
      .def("chat_prompt", chat_prompt, WithoutGil())
      .def("chat", chat)
      .def("generate", generate)
      .def("logits", logits)
      .def("embed", embed)
      .def("embed_images", embed_images)
      .def("transcribe", transcribe)
      .def("rerank", rerank, WithoutGil());
}

}  // namespace bitmill::python
