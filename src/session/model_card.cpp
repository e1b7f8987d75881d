#include "session/model_card.h"

#include <sys/stat.h>

#include <nlohmann/json.hpp>

#include "base/mapped_file.h"
#include "text/settings.h"

namespace bitmill {

std::vector<ModelCard> with_adapters(const std::vector<ModelCard>& models) {
  std::vector<ModelCard> all;
  for (const ModelCard& model : models) {
    for (const std::string& name : model.adapters) {
      ModelCard& adapted = all.emplace_back(model);
      adapted.name = adapted.source = name;
    }
    all.push_back(model);
  }
  return all;
}

ModelCard filled_in(ModelCard card, const Session& session) {
  session.text().require_sound();
  const Checkpoint& checkpoint = session.model().checkpoint();
  card.is_gguf = checkpoint.kind() == CheckpointKind::gguf;
  card.family = card.is_gguf ? std::string(checkpoint.metadata().string("general.architecture").value_or(""))
                             : checkpoint.config().value("model_type", "");
  card.bytes = 0;
  for (const MappedFile* file : checkpoint.files()) card.bytes += std::ssize(file->text());
  if (struct stat status{}; stat(checkpoint.path().c_str(), &status) == 0) card.modified = status.st_mtime;
  card.context = session.model().network().context;
  card.embeds = session.model().network().pooling.has_value();
  if (card.embeds) card.adapters.clear();  // an encoder always uses its one
  card.chats = !card.embeds && session.text().has_chat();
  card.reasons = card.chats && session.text().chat().source(/*with_tools=*/false).find("think") != std::string::npos;
  card.sees = card.chats && session.sight().tower().is_present();
  Json tokenizer = Json::object();
  for (const auto& [role, text] : text::read_named_tokens(checkpoint)) tokenizer[role] = text;
  if (card.chats) tokenizer["chat_template"] = session.text().chat().source(/*with_tools=*/false);
  card.tokenizer_json =
      std::make_shared<const std::string>(tokenizer.dump(-1, ' ', false, Json::error_handler_t::replace));
  return card;
}

}  // namespace bitmill
