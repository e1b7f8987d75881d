#include "metal/stand_in/objects.h"

#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace stand_in {
namespace {

struct Counts {
  Counts() { unsetenv("LD_PRELOAD"); }  // the compiler needs neither this library nor the sanitizers
  ~Counts() {
    const char* path = std::getenv("STAND_IN_REPORT");
    if (path == nullptr) return;
    std::ofstream file(path);
    const char* before = "{";
    for (const auto& [what, amount] : amounts) file << std::exchange(before, ", ") << '"' << what << "\": " << amount;
    file << "}\n";
  }

  std::mutex mutex;
  std::map<std::string, int64_t> amounts{{"live_objects", 0}};
} counts;

class Pool final : public Object {
 public:
  Pool() : outer_(std::exchange(innermost, this)) {}
  ~Pool() override {
    require(innermost == this, "autorelease pools end out of order");
    for (Object* object : objects) object->release();
    innermost = outer_;
  }

  static inline thread_local Pool* innermost = nullptr;
  std::vector<Object*> objects;

 private:
  Pool* outer_;
};

struct Error final : Object {
  explicit Error(std::string initial) : text(std::move(initial)) {}
  Reply receive(Message& message) override {
    if (message == "localizedDescription") return (new String(text))->autorelease();
    return Object::receive(message);
  }

  std::string text;
};

struct Class final : Object {
  explicit Class(std::string initial) : name(std::move(initial)) { count("live_objects", -1); }
  Reply receive(Message& message) override {
    if (message == "new") {
      Object* made = name == "NSAutoreleasePool" ? new Pool : make_metal_object(name);
      require(made != nullptr, "no class " + name);
      return made;
    }
    if (name != "NSString" || message != "stringWithCString:encoding:") return Object::receive(message);
    const auto* text = message.next<const char*>();
    require(message.number() == 4, "a string is not UTF-8");
    return (new String(text))->autorelease();
  }

  std::string name;
};

}  // namespace

Object::Object() { count("live_objects"); }
Object::~Object() { count("live_objects", -1); }

Reply Object::receive(Message& message) {
  if (message == "retain") {
    retain();
    return this;
  }
  require(message == "release", "unrecognized selector " + message.selector());
  release();
  return {};
}

void Object::release() {
  if (--references_ == 0) delete this;
}

Object* Object::autorelease() {
  require(Pool::innermost != nullptr, "an object is autoreleased with no pool in place");
  return Pool::innermost->objects.emplace_back(this);
}

Reply String::receive(Message& message) {
  return message == "UTF8String" ? Reply::pointer(text.c_str()) : Object::receive(message);
}

Object* make_error(std::string text) { return (new Error(std::move(text)))->autorelease(); }

bool has_fault(std::string_view name) {
  const char* fault = std::getenv("STAND_IN_FAULT");
  return fault != nullptr && name == fault;
}

void count(const std::string& what, int64_t amount) {
  const std::scoped_lock lock(counts.mutex);
  counts.amounts[what] += amount;
}

}  // namespace stand_in

extern "C" {

// On x86-64, a variadic function receives integers, pointers and structs just as a plain one does.
[[gnu::visibility("default")]] uint64_t objc_msgSend(stand_in::Object* self, const char* selector, ...) {
  stand_in::require(self != nullptr, std::string(selector) + " is sent to nil");
  va_list arguments;
  va_start(arguments, selector);
  stand_in::Message message(selector, arguments);
  const stand_in::Reply reply = self->receive(message);
  va_end(arguments);
  return reply.bits;
}

[[gnu::visibility("default")]] const char* sel_registerName(const char* name) {
  static std::mutex mutex;
  static std::set<std::string> names;
  const std::scoped_lock lock(mutex);
  return names.insert(name).first->c_str();
}

[[gnu::visibility("default")]] stand_in::Object* objc_getClass(const char* name) {
  static std::mutex mutex;
  static auto& classes = *new std::map<std::string, stand_in::Class>;  // which outlive everything
  const std::scoped_lock lock(mutex);
  return &classes.try_emplace(name, name).first->second;
}
}
