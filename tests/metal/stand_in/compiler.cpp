#include "metal/stand_in/compiler.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>

namespace stand_in {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBatchBytes = 1 << 20;  // starting clang and the linker takes as long as a kernel does

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  require(value != nullptr, std::string(name) + " is not set");
  return value;
}

std::string read_file(const fs::path& path) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// Each text between `open` and the next `close`.
std::vector<std::string> enclosed(const std::string& text, const std::string& open, const std::string& close) {
  std::vector<std::string> found;
  for (size_t at = text.find(open); at != std::string::npos; at = text.find(open, at)) {
    at += open.size();
    found.push_back(text.substr(at, text.find(close, at) - at));
  }
  return found;
}

std::string name_in(const std::string& source) { return enclosed(source, "kernel void ", "(").at(0); }
std::string key_of(const std::string& text) { return std::to_string(std::hash<std::string>()(text)); }

/// A function that gives each of the kernel's parameters what its attribute asks for.
std::string entry_for(const std::string& source, const fs::path& path) {
  static const std::map<std::string, std::string> kMeanings{
      {"buffer(0)", "*reinterpret_cast<constant Arguments*>(t->buffer)"},
      {"threadgroup(0)", "reinterpret_cast<threadgroup uint4*>(t->shared)"},
      {"threadgroup_position_in_grid", "uint3{t->position[0], t->position[1], t->position[2]}"},
      {"threadgroups_per_grid", "uint3{t->count[0], t->count[1], t->count[2]}"},
      {"simdgroup_index_in_threadgroup", "t->simdgroup"},
      {"thread_index_in_simdgroup", "t->lane"}};
  std::string arguments;
  for (const std::string& attribute : enclosed(source, "[[", "]]")) {
    require(kMeanings.contains(attribute), "unknown attribute " + attribute);
    arguments += (arguments.empty() ? "" : ", ") + kMeanings.at(attribute);
  }
  const std::string key = key_of(source);
  return "namespace n" + key + " {\n#include \"" + path.string() + "\"\nextern \"C\" void entry" + key +
         "(const StandInThread* t) { " + name_in(source) + "(" + arguments + "); }\n}\n";
}

struct Batch {
  std::string text = "#include <metal_stdlib>\n";
  size_t source_bytes = 0;
  std::once_flag built;
  void* library = nullptr;
  std::string log;

  void build() {
    const std::string stem = (fs::path(setting("STAND_IN_FOLDER")) / key_of(text)).string();
    std::string clang =
        "'" + setting("STAND_IN_CLANG") +
        "' -std=c++14 -O0 -march=native -ffp-contract=off -fno-exceptions -nostdinc -I'" STAND_IN_INCLUDE
        "' -Werror -Wconversion -Wdouble-promotion -Wno-unknown-attributes -Wno-keyword-macro '" +
        stem + ".cpp' 2>'" + stem + ".log'";
    if (std::getenv("STAND_IN_SANITIZE") != nullptr) {
      clang += " -fsyntax-only && " + clang +
               " -w -DSTAND_IN_ONE_SPACE -shared-libsan -mllvm -asan-stack=0 -mllvm "
               "-asan-instrumentation-with-call-threshold=0 -fno-sanitize-recover=all"
               " -fsanitize=address,alignment,shift,signed-integer-overflow,integer-divide-by-zero,float-cast-overflow";
    }
    if (!fs::exists(stem + ".so")) {
      std::ofstream(stem + ".cpp") << text;
      // NOLINTNEXTLINE(bugprone-command-processor): the command is two runs of clang, with a redirection
      if (std::system((clang + " -fPIC -shared -nostdlib++ -o '" + stem + ".so'").c_str()) != 0) {
        log = read_file(stem + ".log");
        return;
      }
    }
    library = dlopen((stem + ".so").c_str(), RTLD_NOW);
    if (library == nullptr) log = dlerror();
  }
};

using Batches = std::map<std::string, std::shared_ptr<Batch>>;  // by source

Batches batch_folder() {
  std::set<fs::path> paths;
  for (const auto& entry : fs::directory_iterator(setting("STAND_IN_FOLDER"))) {
    if (entry.path().extension() == ".metal") paths.insert(entry.path());
  }
  Batches batches;
  auto batch = std::make_shared<Batch>();
  for (const fs::path& path : paths) {
    if (batch->source_bytes > kBatchBytes) batch = std::make_shared<Batch>();
    const std::string source = read_file(path);
    batch->text += entry_for(source, path);
    batch->source_bytes += source.size();
    batches[source] = batch;
  }
  return batches;
}

std::shared_ptr<Batch> batch_of(const std::string& source) {
  static std::mutex mutex;
  static Batches batches = batch_folder();
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Batch>& batch = batches[source];
  if (!batch) {
    const fs::path path = fs::path(setting("STAND_IN_FOLDER")) / (key_of(source) + ".alone");
    std::ofstream(path) << source;
    batch = std::make_shared<Batch>();
    batch->text += entry_for(source, path);
  }
  return batch;
}

}  // namespace

Compiled compile(const std::string& source) {
  const std::shared_ptr<Batch> batch = batch_of(source);
  std::call_once(batch->built, [&] { batch->build(); });
  Compiled compiled{
      .name = name_in(source), .has_shared = source.find("[[threadgroup(0)]]") != std::string::npos, .log = batch->log};
  if (batch->library == nullptr) return compiled;
  compiled.entry = reinterpret_cast<Entry>(dlsym(batch->library, ("entry" + key_of(source)).c_str()));
  for (const std::string& member : enclosed(enclosed(source, "struct Arguments {", "}").at(0), "\n  ", ";")) {
    require(member.starts_with("device uchar* ") || member.starts_with("ulong "),
            "an argument is not eight bytes: " + member);
    compiled.is_pointer.push_back(member.starts_with("device"));
  }
  return compiled;
}

}  // namespace stand_in
