// `bitmill run`: answers one prompt, or chats on a terminal. It uses the public API alone.
#include <fmt/core.h>

#include <algorithm>

#include "apps/chat.h"
#include "apps/command.h"
#include "apps/input.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "apps/terminal.h"
#include "base/strings.h"

namespace bitmill::cli {
namespace {

constexpr std::string_view kHelp = R"(/clear        Starts over
/system TEXT  Sets the system message; with no text, removes it
/image FILE   Puts an image before the next message
/bye          Leaves, as Ctrl-D does
Ctrl-C        Stops an answer
A paste is one message. To type several lines, end each with \, or put """ before and after them.)";

void attach(Chat& chat, std::string_view typed) try {
  chat.attach(read_image(typed_path(typed)));
} catch (const Error& error) {
  throw Error(ErrorKind::invalid_argument, error.what());  // which the conversation outlives
}

void converse(Chat& chat) {
  note("Ctrl-C stops an answer, Ctrl-D leaves, and /help says more.");
  while (const std::optional<std::string> turn = read_turn()) {
    const std::string_view word = std::string_view(*turn).substr(0, turn->find_first_of(" \n"));
    const std::string_view rest = trimmed(std::string_view(*turn).substr(word.size()));
    const bool had_images = chat.has_images();
    try {
      if (word == "/system") {
        chat.set_system(std::string(rest));
      } else if (word == "/image") {
        attach(chat, rest);
      } else if (trimmed(*turn) == "/bye") {
        return;
      } else if (trimmed(*turn) == "/clear") {
        chat.clear();
      } else if (trimmed(*turn) == "/help") {
        note(kHelp);
      } else if (!trimmed(*turn).empty()) {
        chat.say(*turn);
      }
    } catch (const Error& error) {  // a message that is too long should not cost the conversation
      if (error.kind() != ErrorKind::invalid_argument) throw;
      const bool lost_images = had_images && !chat.has_images();
      note(fmt::format("error: {}{}", error.what(), lost_images ? " (its images are dropped; /image adds one)" : ""));
    }
  }
}

class Run final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("-p,--prompt", prompt_, "The prompt, after any text on standard input (default: a chat on a terminal)");
    options.repeated("--image", image_files_, "A JPEG, PNG or WebP file, which comes before the prompt's text");
    model_.declare_projector(options);
    options.add("--system", system_, "The system message");
    options.flag("--raw", raw_, "Continue the prompt as it is, with no chat template");
    model_.declare_template(options);
    options.add("--tools", tools_file_, "A JSON file with a list of tools, as OpenAI has them").once();
    options.add("--reasoning-effort", effort_, "none, minimal, low, medium, high, xhigh or max");
    options.add("-n,--max-tokens", generate_.max_tokens, "Stop an answer after this many tokens", {0});
    options.repeated("--stop", generate_.stop, "Stop an answer before this text");
    options.add("--json-schema", schema_file_, "A file with the JSON schema that the answer must follow");
    options.add("--regex", generate_.regex, "A regular expression that the answer must match");
    options.add("--grammar", grammar_file_, "A GBNF file with the grammar that the answer must follow");
    options.flag("--ignore-eos", generate_.ignore_end_tokens, "Go on after an end token");
    add_sampling_options(options, generate_);
    options.add("--repetition-penalty", generate_.repetition_penalty,
                "On the prompt's and the answer's tokens; 1 is none", {0.01, 100});
    options.add("--frequency-penalty", generate_.frequency_penalty, "For each time that a token is in the answer",
                {-2, 2});
    options.add("--presence-penalty", generate_.presence_penalty, "For a token that is in the answer", {-2, 2});
    model_.declare_speculation(options);
  }

  void run() override {
    if (model_.follow()) return;
    const bool wants_template = system_ || model_.template_file || tools_file_ || !image_files_.empty();
    if (raw_ && wants_template) {
      throw UsageError("--raw uses no chat template, so it excludes --system, --template, --tools and --image");
    }
    if (const std::optional<std::string> piped = read_piped_input()) {
      prompt_ = *piped +
                (piped->empty() || !prompt_ ? ""
                 : piped->ends_with('\n')   ? "\n"
                                            : "\n\n") +
                prompt_.value_or("");
    }
    Conversation start{.reasoning_effort = effort_};
    if (system_) start.messages.push_back({"system", *system_});
    if (tools_file_) start.tools = read_tool_list(*tools_file_);
    generate_.json_schema = read_source(schema_file_);
    generate_.grammar = unix_lines(read_source(grammar_file_));
    std::vector<std::string> images(image_files_.size());
    std::ranges::transform(image_files_, images.begin(), read_image);
    model_.options.expect_images = !images.empty();
    Model model = model_.load();
    const bool lacks_template = !raw_ && !wants_template && !model.has_chat_template();
    static_cast<void>(model.tokenize(""));  // a model that cannot read text is an error before it is a note
    if (lacks_template) note("note: the model has no chat template, so it continues the text as it is");
    const CtrlC ctrl_c;
    Chat chat(model, start, generate_, raw_ || lacks_template);
    for (std::string& image : images) chat.attach(std::move(image));
    prompt_ ? chat.say(*prompt_) : converse(chat);
  }

 private:
  ModelArguments model_;
  GenerateOptions generate_;
  std::optional<std::string> prompt_;
  std::optional<std::string> system_;
  std::optional<std::string> tools_file_;
  std::optional<std::string> schema_file_;
  std::optional<std::string> grammar_file_;
  std::vector<std::string> image_files_;
  std::string effort_;
  bool raw_ = false;
};

}  // namespace

std::unique_ptr<Command> make_run() { return std::make_unique<Run>(); }

}  // namespace bitmill::cli
