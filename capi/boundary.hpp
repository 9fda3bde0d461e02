/// What every function of the C API does at its edge: it checks pointers and catches exceptions.
#pragma once

#include <string_view>

#include "fusejit/fusejit.h"
#include "support/error.hpp"

namespace fusejit::capi {

/// Call in a catch block. Keeps the message for fusejit_last_error().
[[gnu::cold]] fusejit_status status_of_exception();

template <class Work>
fusejit_status guarded(Work work) {
  try {
    work();
    return FUSEJIT_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) [[unlikely]]
    reject("{} is NULL", name);
  return *pointer;
}

inline const char* text_of(const char* text, std::string_view name) {
  return &required(text, name);
}

/// Sets `*handle` to a new one that holds what `make` gives.
template <class Handle, class Make>
fusejit_status create(Handle** handle, Make make) {
  return guarded([&] {
    Handle*& place = required(handle, "the place for the new handle");
    place = new Handle{make()};
  });
}

}  // namespace fusejit::capi
