// A model that is ready to answer. The commands, the library and the server all ask it in the same way: a query
// becomes requests for the engine, and `Answer`s that read what the engine draws.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "session/answer.h"
#include "session/loaded_model.h"
#include "session/query.h"
#include "session/sight.h"

namespace bitmill {

/// For each choice, a request that the engine has checked, and its answer.
struct Choices {
  std::vector<Request> requests;
  std::vector<Answer> answers;
  std::function<Grammar()> grammar;  // if they still need `constrain`

  /// Comes before the requests are submitted. It is a step of its own since it may take seconds.
  void constrain();
};

class ContextOverflow : public Error {
 public:
  explicit ContextOverflow(const std::string& message) : Error(ErrorKind::invalid_argument, message) {}
};

/// Once loaded it is for any thread, but for the engine, the encoder and the transcriber, which are for one at a time.
class Session {
 public:
  /// Finds and checks the model, and reads no weights yet.
  Session(std::string_view model, const ModelOptions& options)
      : model_(model, options), text_(model_.checkpoint(), options.chat_template), sight_(model_, model, options) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  void load(const ModelOptions& options, const Capacity& capacity);
  /// Compiles the kernels that a server's traffic will meet.
  void warm_up();

  [[nodiscard]] const LoadedModel& model() const { return model_; }
  [[nodiscard]] const ModelText& text() const { return text_; }
  [[nodiscard]] Sight& sight() const { return sight_; }
  [[nodiscard]] bool generates() const { return engine_ != nullptr; }
  [[nodiscard]] int64_t context() const;
  [[nodiscard]] int64_t slots() const;
  /// The ids that both the tokenizer and the weights have.
  [[nodiscard]] int32_t vocab() const;
  /// The device and the sizes, in words.
  [[nodiscard]] std::string summary() const;

  [[nodiscard]] Prompt prompt(const Query& query) const;

  // These throw `unsupported` for a model of the other kind.
  [[nodiscard]] Engine& engine() const;
  [[nodiscard]] Encoder& encoder() const;
  [[nodiscard]] Transcriber& transcriber() const;
  [[nodiscard]] Choices prepare(const Query& query) const;

 private:
  LoadedModel model_;
  ModelText text_;
  mutable Sight sight_;  // which has its own locks
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Encoder> encoder_;
  std::shared_ptr<Transcriber> transcriber_;
};

}  // namespace bitmill
