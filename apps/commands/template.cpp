// `bitmill template`: the prompt that a chat request becomes.
#include <fmt/format.h>

#include "apps/command.h"
#include "apps/open_checkpoint.h"
#include "apps/output.h"
#include "text/chat.h"
#include "text/tokenizer.h"

namespace bitmill::cli {
namespace {

class Template final : public Command {
 public:
  void declare(Options& options) override {
    add_model_argument(options, model_);
    options.add("--request", request_, "An OpenAI chat request, as a JSON file").required = true;
    options.add("--template", source_, "A Jinja file to use instead of the model's chat template");
    options.flag("--ids", ids_, "Print the prompt's token ids, as a JSON array");
  }

  void run() override {
    const std::string request = read_text_file(request_);
    const Checkpoint checkpoint = open_checkpoint(model_, /*weights=*/false);
    const ChatTemplate chat = source_ ? ChatTemplate(checkpoint, read_text_file(*source_)) : ChatTemplate(checkpoint);
    const MarkedText prompt = chat.render_request(request);
    print(ids_ ? fmt::format("[{}]\n", fmt::join(Tokenizer(checkpoint).encode_prompt(prompt), ", ")) : prompt.str());
  }

 private:
  std::string model_;
  std::string request_;
  std::optional<std::string> source_;
  bool ids_ = false;
};

}  // namespace

std::unique_ptr<Command> make_template() { return std::make_unique<Template>(); }

}  // namespace bitmill::cli
