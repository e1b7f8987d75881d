// Ollama's API, but for the routes that manage its store of models.
#pragma once

#include "server/dialects/dialect.h"

namespace bitmill::server::ollama {

Reader read_chat, read_generate, read_embed, read_one_embedding;
Lister list_models, list_loaded, show_model, version;
ErrorWriter error_json;

std::unique_ptr<Writer> make_writer(bool chat, const Target& target);
/// For a request with nothing to answer, which only loads the model.
std::string loaded_json(bool chat, const Target& target);

}  // namespace bitmill::server::ollama
