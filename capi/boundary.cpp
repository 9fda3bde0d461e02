#include "capi/boundary.hpp"

#include <cxxabi.h>

#include "fusejit/version.hpp"

namespace fusejit::capi {
namespace {

constinit thread_local const char* last_error = "";

fusejit_status failed(fusejit_status status, const char* message) {
  thread_local std::string kept;
  try {
    last_error = kept.assign(message).c_str();
  } catch (const std::bad_alloc&) {
    last_error = "there is no memory for the error's message";
  }
  return status;
}

fusejit_status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::invalid_argument:
      return FUSEJIT_ERROR_INVALID_ARGUMENT;
    case ErrorKind::compile:
      return FUSEJIT_ERROR_COMPILE;
    case ErrorKind::no_compiler:
      return FUSEJIT_ERROR_NO_COMPILER;
    case ErrorKind::not_cached:
      return FUSEJIT_ERROR_NOT_CACHED;
    case ErrorKind::driver:
      return FUSEJIT_ERROR_DRIVER;
    case ErrorKind::io:
      return FUSEJIT_ERROR_IO;
    case ErrorKind::format:
      return FUSEJIT_ERROR_FORMAT;
    case ErrorKind::communication:
      return FUSEJIT_ERROR_COMMUNICATION;
  }
  return FUSEJIT_ERROR_INTERNAL;
}

}  // namespace

fusejit_status status_of_exception() {
  try {
    throw;
  } catch (const Error& error) {
    return failed(status_of(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return failed(FUSEJIT_ERROR_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return failed(FUSEJIT_ERROR_INTERNAL, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // This is how pthread_cancel ends a thread. Stopping it aborts the process.
  } catch (...) {
    return failed(FUSEJIT_ERROR_INTERNAL, "an exception of an unknown type");
  }
}

}  // namespace fusejit::capi

const char* fusejit_last_error() { return fusejit::capi::last_error; }

#define FUSEJIT_QUOTED(major, minor, patch) #major "." #minor "." #patch
#define FUSEJIT_DOTTED(...) FUSEJIT_QUOTED(__VA_ARGS__)

const char* fusejit_version() {
  return FUSEJIT_DOTTED(FUSEJIT_VERSION_MAJOR, FUSEJIT_VERSION_MINOR, FUSEJIT_VERSION_PATCH);
}
