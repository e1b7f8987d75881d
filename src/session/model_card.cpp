#include "session/model_card.h"

#include <sys/stat.h>

#include <nlohmann/json.hpp>

#include "base/mapped_file.h"

namespace bitmill {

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
  card.chats = !card.embeds && session.text().has_chat();
  card.reasons = card.chats && session.text().chat().source(/*with_tools=*/false).find("think") != std::string::npos;
  return card;
}

}  // namespace bitmill
