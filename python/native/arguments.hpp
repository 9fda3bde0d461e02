#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "native/array.hpp"
#include "runtime/function.hpp"

namespace fusejit::python {

/// Turns Python objects into the arguments of a user's kernel.
class Arguments {
 public:
  /// Reads the arrays among `given`. Where `config` has no device yet, or `has_stream` is false, it
  /// sets them from the arrays.
  Arguments(std::string_view kernel, const nb::tuple& given, LaunchConfig& config, bool has_stream);

  /// Converts each to its parameter's type, or throws. The result lives as long as this does.
  std::span<const Argument> convert(const Function& function, bool allow_strided);

  /// After the launch: makes the work that the arrays' libraries are given later wait for it.
  void order_after(const DeviceScope& scope, Stream stream) const;

  /// Tells autograd of the tensors that went to pointers that are not const.
  void mark_written(const Function& function) const;

 private:
  struct Item {
    nb::handle object;
    std::optional<Array> array = {};
    bool is_immutable = false;
    std::uint64_t bits = 0;  ///< A pointer or number, in the low bytes.
    nb::bytes copy = {};     ///< Any other value.
  };

  static void read_tensor(const Torch& torch, Item& item);
  void read_foreign(const std::vector<std::size_t>& indices, LaunchConfig& config, bool has_stream);
  static Argument convert(Item& item, const Function::Parameter& parameter, bool allow_strided);

  std::vector<Item> items_;
  std::vector<Argument> arguments_;
  std::optional<Stream> later_stream_;  ///< CuPy's, if the launch is on another.
  bool must_wait_ = false;              ///< For a library that does not tell its stream.
};

}  // namespace fusejit::python
