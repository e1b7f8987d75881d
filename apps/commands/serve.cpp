// `bitmill serve`: models over HTTP.
#include "apps/command.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/environment.h"
#include "base/strings.h"
#include "server/server.h"

namespace bitmill::cli {
namespace {

class Serve final : public Command {
 public:
  void declare(Options& options) override {
    options.repeated("MODEL", models_, "A GGUF file, a folder of safetensors, or a hub name").required = true;
    model_.declare_loading(options);
    model_.declare_template(options);
    model_.declare_speculation(options);
    model_.declare_projector(options);
    options.flag("--mostly-text", mostly_text_, "Fetch no projector and keep no GPU memory for images until one comes");
    options.add("--host", server_.host, "The address to listen on; 0.0.0.0 lets other machines connect");
    options.add("--port", server_.port, "The port; 0 picks a free one", {0, 65535});
    options.repeated("--api-key", server_.api_keys, "A key that lets a client in (default: $BITMILL_API_KEY)");
    options.repeated("--cors", server_.cors_origins, "The origin of a web page that may use the server, or *");
    options.repeated("--allow-host", server_.allowed_hosts, "A public name that a proxy passes on as the Host");
    options.add("--alias", server_.alias, "The model's name in responses (default: from MODEL)");
    options.add("--parallel", server_.parallel, "Sequences that run at once (default: from the memory)",
                {1, server::kMaxParallel});
    options.add("--max-queue", server_.max_queue, "Sequences that may wait; further requests get a 429", {0, 65536});
    options.add("--cache-tokens", server_.cache_tokens,
                "Tokens in the KV cache of all sequences (default: a context for each, if memory allows)", {0});
    options.add("--max-loaded", server_.max_loaded, "Models in memory at once (default: as many as fit)", {1});
    options.add("--max-body", server_.max_body_mib, "The largest request, in MiB", {1, 128});
    options.add("--idle-timeout", server_.idle_seconds, "Seconds that a client may keep us waiting", {1, 86400});
    options.flag("--log-requests", server_.log_requests, "Write a line for each request: counts and times, no text");
  }

  void run() override {
    const std::string from_environment = environment({"BITMILL_API_KEY"});
    if (server_.api_keys.empty() && !from_environment.empty()) server_.api_keys = {from_environment};
    for (std::string& key : server_.api_keys) {
      key = std::string(trimmed(key));
      if (key.empty()) throw UsageError("the API key is empty");  // an unset variable must not let everyone in
    }
    if (server_.host.empty()) throw UsageError("--host is empty");
    if (models_.size() > 1 && (!server_.alias.empty() || model_.template_file || !model_.options.draft.empty() ||
                               !model_.options.lora.empty())) {
      throw UsageError("--alias, --template, --draft and --lora are for one model");
    }
    if (models_.size() > 1 && !model_.options.projector.empty()) throw UsageError("--mmproj is for one model");
    model_.options.expect_images = !mostly_text_;
    if (models_.size() > 1 && model_.options.nodes.count > 1) throw UsageError("--nodes is for one model");
    // Two of NCCL's groups on the same cards can wait for each other for ever.
    if (server_.max_loaded == 0 && model_.device.device.find(',') != std::string::npos) server_.max_loaded = 1;
    model_.model = models_[0];
    if (model_.follow()) return;
    server_.log = note;
    server::serve(models_, model_.complete(), server_);
  }

 private:
  std::vector<std::string> models_;
  ModelArguments model_;
  server::ServerOptions server_;
  bool mostly_text_ = false;
};

}  // namespace

std::unique_ptr<Command> make_serve() { return std::make_unique<Serve>(); }

}  // namespace bitmill::cli
