// `bitmill run`: answers one prompt, or chats on a terminal. It uses the public API alone.
#include <fmt/core.h>

#include "apps/command.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "apps/terminal.h"

namespace bitmill::cli {
namespace {

std::string speed(int64_t tokens, double seconds) {
  if (tokens < 1 || seconds <= 0) return "";
  return fmt::format(" at {:.1f}/s", static_cast<double>(tokens) / seconds);
}

/// Streams the answer to standard output, and then its speed to standard error.
std::string answer(Model& model, const std::vector<int32_t>& prompt, const GenerateOptions& options) {
  const Generation result = model.generate(prompt, options, [](std::string_view text) {
    print(text);
    return !CtrlC::pressed();
  });
  if (!result.text.empty() && !result.text.ends_with('\n')) end_answer_line();
  if (result.stop == StopReason::context_full) {
    note(fmt::format("note: the answer ends here because the context of {} tokens is full", model.context()));
  }
  const int64_t fed = result.tokens.empty() ? 0 : std::ssize(prompt) - result.cached_tokens;
  const int64_t drawn = std::ssize(result.tokens);
  const std::string guesses = result.drafted_tokens > 0 ? fmt::format("; {} of {} guesses were right",
                                                                      result.accepted_tokens, result.drafted_tokens)
                                                        : "";
  note(fmt::format("[{}: {} prompt tokens{}, {} new{}{}]", model.device(), fed, speed(fed, result.prompt_seconds),
                   drawn, speed(drawn - 1, result.decode_seconds), guesses));
  return result.text;
}

/// The messages so far: the system's, if any, then turns of a question and an answer.
class Conversation {
 public:
  explicit Conversation(const std::optional<std::string>& system) {
    if (system) messages_.push_back({"system", *system});
    first_turn_ = std::ssize(messages_);
  }

  /// Leaves out the oldest turns if the prompt would take over three quarters of the context. They are forgotten only
  /// once the question has its answer.
  std::vector<int32_t> prompt_for(const Model& model, const std::string& question) {
    asked_ = messages_;
    asked_.push_back({"user", question});
    std::vector<int32_t> prompt = model.chat_prompt(asked_);
    while (std::ssize(prompt) > model.context() / 4 * 3 && std::ssize(asked_) > first_turn_ + 1) {
      asked_.erase(asked_.begin() + first_turn_, asked_.begin() + first_turn_ + 2);
      prompt = model.chat_prompt(asked_);
    }
    return prompt;
  }

  void add_answer(std::string text) {
    if (const size_t turns = (messages_.size() + 1 - asked_.size()) / 2; turns > 0) {
      note(fmt::format("note: to fit the context, the model no longer sees the oldest {}",
                       turns == 1 ? "turn" : fmt::format("{} turns", turns)));
    }
    messages_ = std::move(asked_);
    messages_.push_back({"assistant", std::move(text)});
  }

 private:
  std::vector<Message> messages_;
  std::vector<Message> asked_;
  int64_t first_turn_;
};

class Run final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("-p,--prompt", prompt_, "The prompt (default: a chat on a terminal, else standard input)");
    options.add("--system", system_, "The system message");
    options.flag("--raw", raw_, "Continue the prompt as it is, with no chat template");
    model_.declare_template(options);
    options.add("-n,--max-tokens", generate_.max_tokens, "Stop an answer after this many tokens", {0});
    options.flag("--ignore-eos", generate_.ignore_end_tokens, "Go on after an end token");
    add_sampling_options(options, generate_);
    model_.declare_speculation(options);
  }

  void run() override {
    const bool wants_template = system_ || !model_.template_file.empty();
    if (raw_ && wants_template) throw UsageError("--raw uses no chat template, so it excludes --system and --template");
    if (!prompt_) prompt_ = read_piped_input();
    Model model = model_.load();
    const bool plain = raw_ || (!wants_template && !model.has_chat_template());
    const CtrlC ctrl_c;
    Conversation conversation(system_);
    const auto reply = [&](const std::string& text) {
      if (!plain) return conversation.add_answer(answer(model, conversation.prompt_for(model, text), generate_));
      answer(model, model.tokenize(text), generate_);
      if (!std::exchange(raw_, true)) note("note: the model has no chat template, so it continued the text as it is");
    };
    if (prompt_) return reply(*prompt_);

    note("Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves.");
    while (const std::optional<std::string> line = read_line("> ")) {
      try {
        if (*line == "/clear") {
          conversation = Conversation(system_);
        } else if (!line->empty()) {
          reply(*line);
        }
      } catch (const Error& error) {  // a message that is too long should not cost the conversation
        if (error.kind() != ErrorKind::invalid_argument) throw;
        note(fmt::format("error: {}", error.what()));
      }
    }
  }

 private:
  ModelArguments model_;
  GenerateOptions generate_;
  std::optional<std::string> prompt_;
  std::optional<std::string> system_;
  bool raw_ = false;
};

}  // namespace

std::unique_ptr<Command> make_run() { return std::make_unique<Run>(); }

}  // namespace bitmill::cli
