// The model runner. Whatever may take long runs without the GIL, and callbacks take it back.
#include "bitmill/model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/error.h"
#include "python/native/bindings.h"

namespace bitmill::python {
namespace {

namespace nb = nanobind;
using Tokens = std::vector<int32_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// Lets Ctrl-C end a long call from within one of its callbacks.
void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void open_model(Model* self, const nb::bytes& path, const std::string& device, int threads, int64_t context,
                const std::string& kv_type, const std::string& quantize, const std::string& chat_template,
                const nb::callable& on_progress, const nb::callable& on_note) {
  const std::string name(path.c_str(), path.size());
  ModelOptions options{.device = device,
                       .threads = threads,
                       .context = context,
                       .kv_type = kv_type,
                       .quantize = quantize,
                       .chat_template = chat_template};
  options.on_progress = [&](std::string_view task, int64_t done, int64_t total) {
    const nb::gil_scoped_acquire locked;
    check_signals();
    on_progress(text_of(task), done, total);
  };
  options.on_note = [&](std::string_view note) {
    const nb::gil_scoped_acquire locked;
    on_note(text_of(note));
  };
  const nb::gil_scoped_release unlocked;
  new (self) Model(name, options);
}

Tokens chat_prompt(const Model& model, const std::vector<std::pair<std::string, std::string>>& turns) {
  std::vector<Message> messages;
  for (const auto& [role, content] : turns) messages.push_back({role, content});
  return model.chat_prompt(messages);
}

GenerateOptions generate_options(std::optional<int64_t> max_tokens, std::optional<float> temperature,
                                 std::optional<int> top_k, std::optional<float> top_p, std::optional<float> min_p,
                                 std::optional<uint64_t> seed, bool ignore_end_tokens) {
  return {max_tokens, temperature, top_k, top_p, min_p, seed, ignore_end_tokens};
}

void generate(Model& model, const Tokens& prompt, const GenerateOptions& options, const nb::callable& on_text) {
  const nb::gil_scoped_release unlocked;
  model.generate(prompt, options, [&](std::string_view text) {
    const nb::gil_scoped_acquire locked;
    return nb::cast<bool>(on_text(text_of(text)));
  });
}

void logits(Model& model, const Tokens& tokens, const nb::ndarray<float, nb::c_contig, nb::device::cpu>& out) {
  const int64_t vocab = model.vocab_size();
  if (out.size() != tokens.size() * vocab) fail(ErrorKind::invalid_argument, "logits: the output has the wrong size");
  const nb::gil_scoped_release unlocked;
  model.logits(tokens, [&](int64_t position, std::span<const float> rows) {
    std::ranges::copy(rows, out.data() + position * vocab);
    const nb::gil_scoped_acquire locked;
    check_signals();
  });
}

}  // namespace

void bind_model(nb::module_& m) {
  const nb::class_<GenerateOptions> options(m, "GenerateOptions");
  const auto optional = nb::arg().none();
  m.def("generate_options", generate_options, optional, optional, optional, optional, optional, optional, nb::arg());

  nb::class_<Model>(m, "Model")
      .def("__init__", open_model)
      .def("device", &Model::device)
      .def("context", &Model::context)
      .def("vocab_size", &Model::vocab_size)
      .def("has_chat_template", &Model::has_chat_template)
      .def(
          "tokenize",
          [](const Model& model, const std::string& text, bool special) { return model.tokenize(text, special); },
          Unlocked())
      .def("detokenize", [](const Model& model, const Tokens& tokens) { return text_of(model.detokenize(tokens)); })
      .def("chat_prompt", chat_prompt, Unlocked())
      .def("generate", generate)
      .def("logits", logits)
      .def("embed", [](Model& model, const std::vector<std::string>& texts) { return model.embed(texts); }, Unlocked());
}

}  // namespace bitmill::python
