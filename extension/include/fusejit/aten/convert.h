/// What a bound function can take and return, with pybind11's rules of conversion.
#ifndef FUSEJIT_ATEN_CONVERT_H
#define FUSEJIT_ATEN_CONVERT_H

#include <array>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <fusejit/aten/tensor.h>

namespace fusejit::python {

/// Each returns false if `from` is of another kind. Among overloads, `loose` is at first false.
bool load(_object* from, bool loose, bool& to);
bool load(_object* from, bool loose, long long& to);
bool load(_object* from, bool loose, unsigned long long& to);
bool load(_object* from, bool loose, double& to);
bool load(_object* from, bool loose, std::string& to);
bool load(_object* from, bool loose, aten::Tensor& to);
bool load(_object* from, bool loose, aten::ScalarType& to);
bool load(_object* from, bool loose, aten::Device& to);
bool load(_object* from, bool loose, aten::Scalar& to);
bool load_items(_object* from, bool loose, std::vector<Object>& to);
bool is_none(_object* object);
bool is_text(_object* object);
bool is_tuple(_object* object);

Object from_unsigned(unsigned long long value);
Object list_of(const std::vector<Object>& items);
Object tuple_of(const std::vector<Object>& items);

/// Has `name`, `load(from, loose)`, `get()` and `static cast(value)`. A type without one fails to
/// build.
template <class T, class = void>
struct Convert;

template <class T>
struct ConvertDirectly {
  bool load(_object* from, bool loose) { return python::load(from, loose, value); }
  T& get() { return value; }
  static Object cast(const T& result) { return Argument(result).object; }
  T value;
};

template <>
struct Convert<bool> : ConvertDirectly<bool> {
  static constexpr const char* name = "bool";
};
template <>
struct Convert<aten::Tensor> : ConvertDirectly<aten::Tensor> {
  static constexpr const char* name = "Tensor";
};
template <>
struct Convert<aten::ScalarType> : ConvertDirectly<aten::ScalarType> {
  static constexpr const char* name = "dtype";
};
template <>
struct Convert<aten::Scalar> : ConvertDirectly<aten::Scalar> {
  static constexpr const char* name = "number";
};
template <>
struct Convert<aten::Device> : ConvertDirectly<aten::Device> {
  static constexpr const char* name = "device";
  Convert() : ConvertDirectly{aten::kCPU} {}
};
template <>
struct Convert<std::string> : ConvertDirectly<std::string> {
  static constexpr const char* name = "str";
  static Object cast(std::string_view result) { return Argument(result).object; }
};
template <>
struct Convert<const char*> {
  static Object cast(const char* result) { return Argument(std::string_view(result)).object; }
};

/// pybind11 takes a char for a string of one.
template <class T>
inline constexpr bool is_number =
    std::is_arithmetic_v<T> && !std::is_same_v<T, bool> && !std::is_same_v<T, char>;

template <class T>
struct Convert<T, std::enable_if_t<is_number<T>>> {
  static constexpr const char* name = std::is_integral_v<T> ? "int" : "float";
  using Wide =
      std::conditional_t<std::is_floating_point_v<T>, double,
                         std::conditional_t<std::is_signed_v<T>, long long, unsigned long long>>;

  bool load(_object* from, bool loose) {
    Wide wide = 0;
    if (!python::load(from, loose, wide)) return false;
    value = static_cast<T>(wide);
    return std::is_floating_point_v<T> || static_cast<Wide>(value) == wide;
  }
  T& get() { return value; }
  static Object cast(T result) {
    if constexpr (std::is_unsigned_v<T>) return from_unsigned(result);
    return Argument(aten::Scalar(static_cast<Wide>(result))).object;
  }
  T value;
};

template <class T>
struct Convert<std::optional<T>> {
  static constexpr const char* name = "optional";
  bool load(_object* from, bool loose) {
    if (is_none(from)) return true;
    if (!inner.load(from, loose)) return false;
    value.emplace(inner.get());
    return true;
  }
  std::optional<T>& get() { return value; }
  static Object cast(const std::optional<T>& result) {
    return result ? Convert<T>::cast(*result) : Argument(std::nullopt).object;
  }
  Convert<T> inner;
  std::optional<T> value;
};

template <>
struct Convert<std::nullopt_t> {
  static Object cast(std::nullopt_t none) { return Argument(none).object; }
};

template <class T>
struct Convert<std::vector<T>> {
  static constexpr const char* name = "list";
  bool load(_object* from, bool loose) {
    std::vector<Object> items;
    if (is_text(from) || !load_items(from, loose, items)) return false;
    inner.resize(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (!inner[i].load(items[i].get(), loose)) return false;
      value.push_back(inner[i].get());
    }
    return true;
  }
  std::vector<T>& get() { return value; }
  static Object cast(const std::vector<T>& result) {
    std::vector<Object> items;
    for (const T& item : result) items.push_back(Convert<T>::cast(item));
    return list_of(items);
  }
  std::vector<Convert<T>> inner;
  std::vector<T> value;
};

template <>
struct Convert<aten::IntArrayRef> {
  static constexpr const char* name = "list";
  bool load(_object* from, bool loose);
  aten::IntArrayRef& get() { return value; }
  static Object cast(aten::IntArrayRef result);
  std::vector<std::int64_t> numbers;
  aten::IntArrayRef value;
};

template <std::size_t index, class T>
struct Slot : Convert<std::decay_t<T>> {};

/// Several values side by side. std::tuple takes several times as long to compile.
template <class Indices, class... T>
struct Slots;

template <std::size_t... index, class... T>
struct Slots<std::index_sequence<index...>, T...> : Slot<index, T>... {
  bool load([[maybe_unused]] const Object* from, [[maybe_unused]] bool loose) {
    return (Slot<index, T>::load(from[index].get(), loose) && ...);
  }
  template <class Function>
  decltype(auto) pass_to(Function&& function) {
    return function(static_cast<T>(Slot<index, T>::get())...);
  }
};

template <class Tuple, class... T>
struct ConvertTuple {
  static constexpr const char* name = "tuple";
  bool load(_object* from, bool loose) {
    std::vector<Object> items;
    if (!load_items(from, false, items) || items.size() != sizeof...(T)) return false;
    if (!slots.load(items.data(), loose)) return false;
    slots.pass_to([this](const T&... parts) { value.emplace(parts...); });
    return true;
  }
  Tuple& get() { return *value; }
  static Object cast(const Tuple& result) {
    return std::apply(
        [](const T&... parts) { return tuple_of({Convert<std::decay_t<T>>::cast(parts)...}); },
        result);
  }
  Slots<std::index_sequence_for<T...>, T...> slots;
  std::optional<Tuple> value;
};

template <class... T>
struct Convert<std::tuple<T...>> : ConvertTuple<std::tuple<T...>, T...> {};
template <class A, class B>
struct Convert<std::pair<A, B>> : ConvertTuple<std::pair<A, B>, A, B> {};

}  // namespace fusejit::python

#endif
