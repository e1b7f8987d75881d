// `bitmill template`: the prompt that a chat request becomes.
#include <fmt/format.h>

#include "apps/command.h"
#include "apps/input.h"
#include "apps/open_checkpoint.h"
#include "apps/output.h"
#include "session/model_text.h"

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
    const Conversation conversation = conversation_from_json(read_text(request_));
    const Checkpoint checkpoint = open_checkpoint(model_, /*weights=*/false);
    const ModelText text(checkpoint, read_source(source_));
    print(ids_ ? fmt::format("[{}]\n", fmt::join(text.prompt(conversation).tokens, ", "))
               : text.chat().render(conversation).text.str());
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
