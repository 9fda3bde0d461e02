#pragma once

#include <string>
#include <type_traits>
#include <utility>

#include <dlfcn.h>

#include "support/error.hpp"

namespace fusejit {

/// A library opened at run time and never closed: NVRTC and the driver keep threads and handlers.
class SharedLibrary {
 public:
  /// Failures are thrown as `kind`, with `advice` at the end of the message.
  SharedLibrary(std::string name, ErrorKind kind, std::string advice)
      : name_(std::move(name)),
        kind_(kind),
        advice_(std::move(advice)),
        handle_(dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) fail(kind_, "cannot load {}; {}", dlerror(), advice_);
  }

  const std::string& name() const { return name_; }

  template <class Function>
  Function* function(const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (address == nullptr) fail(kind_, "{} has no {}; {}", name_, symbol, advice_);
    return reinterpret_cast<Function*>(address);
  }

 private:
  std::string name_;
  ErrorKind kind_;
  std::string advice_;
  void* handle_;
};

}  // namespace fusejit

/// Declares a member called `member`: the function `symbol` of the earlier member `library`.
#define FUSEJIT_IMPORT(member, symbol) FUSEJIT_IMPORT_AS(decltype(::symbol), member, symbol)

/// The same, for a function that no header declares.
#define FUSEJIT_IMPORT_AS(Type, member, symbol) \
  std::add_pointer_t<Type> const member = library.function<Type>(#symbol)
