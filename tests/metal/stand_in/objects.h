// A stand-in for the Objective-C runtime. An object reads a message's arguments as the types that Apple's headers give
// them, without a look at the product's declarations.
//
//   STAND_IN_FAULT   no_device, old_gpu, no_mapping, gpu_error, idle_gpu, or an edit of the source in device.cpp
//   STAND_IN_REPORT  a file that gets the counts, as JSON, when the program ends
#pragma once

#include <atomic>
#include <cstdarg>
#include <cstdint>
#include <string>
#include <string_view>

#include "metal/stand_in/grid.h"

namespace stand_in {

class Object;

class Message {
 public:
  Message(const char* selector, va_list& arguments) : selector_(selector), arguments_(arguments) {}

  bool operator==(std::string_view selector) const { return selector_ == selector; }
  [[nodiscard]] std::string selector() const { return std::string(selector_); }

  template <class T>
  T next() {
    return va_arg(arguments_, T);
  }
  uint64_t number() { return next<uint64_t>(); }
  uint8_t byte() { return static_cast<uint8_t>(next<int>()); }
  template <class Class>
  Class& object() {
    auto* found = dynamic_cast<Class*>(next<Object*>());
    require(found != nullptr, "an argument of " + selector() + " is nil or of the wrong class");
    return *found;
  }

 private:
  std::string_view selector_;
  va_list& arguments_;
};

/// A method's result, in its register.
struct Reply {
  Reply(uint64_t number = 0) : bits(number) {}
  Reply(const Object* object) : bits(reinterpret_cast<uint64_t>(object)) {}
  static Reply pointer(const void* address) { return reinterpret_cast<uint64_t>(address); }

  uint64_t bits;
};

class Object {
 public:
  Object();
  virtual ~Object();
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  /// Knows retain and release, and ends the program for anything else.
  virtual Reply receive(Message& message);
  void retain() { ++references_; }
  void release();
  /// Hands the caller's reference to the thread's pool.
  Object* autorelease();

 private:
  std::atomic<int> references_ = 1;
};

struct String final : Object {
  explicit String(std::string initial) : text(std::move(initial)) {}
  Reply receive(Message& message) override;

  std::string text;
};

/// An autoreleased NSError.
Object* make_error(std::string text);
/// An instance of one of Metal's classes, or null if there is no such class.
Object* make_metal_object(std::string_view class_name);

bool has_fault(std::string_view name);
void count(const std::string& what, int64_t amount = 1);

}  // namespace stand_in
