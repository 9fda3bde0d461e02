/// py::object, py::none and py::tuple.
#ifndef FUSEJIT_ATEN_HANDLES_H
#define FUSEJIT_ATEN_HANDLES_H

#include <fusejit/aten/convert.h>

namespace fusejit::pybind {

class object {
 public:
  object() = default;
  explicit object(python::Object held) : held_(std::move(held)) {}
  object(const object&) = default;
  /// Not for a temporary, where pybind11 would set the attribute or item that it came from.
  object& operator=(const object&) & = default;

  const python::Object& held() const { return held_; }
  bool is_none() const { return python::is_none(held_.get()); }
  object attr(const char* name) const;

  template <class T>
  T cast() const {
    python::Convert<T> converted;
    TORCH_CHECK(held_.get() != nullptr && converted.load(held_.get(), true),
                "Unable to cast a Python object to ", python::Convert<T>::name);
    static_assert(!std::is_same_v<T, aten::IntArrayRef>, "it would outlive its numbers");
    return converted.get();
  }

 private:
  python::Object held_;
};

struct none : object {
  none() : object(python::Argument(std::nullopt).object) {}
};

struct tuple : object {
  tuple() : object(python::tuple_of({})) {}
  explicit tuple(python::Object held) : object(std::move(held)) {}
  std::size_t size() const;
  object operator[](std::size_t index) const;
};

template <class... T>
tuple make_tuple(const T&... items) {
  return tuple(python::tuple_of({python::Convert<std::decay_t<const T&>>::cast(items)...}));
}

}  // namespace fusejit::pybind

namespace fusejit::python {

template <class T>
struct Convert<T, std::enable_if_t<std::is_base_of_v<pybind::object, T>>> {
  static constexpr const char* name = std::is_same_v<T, pybind::tuple> ? "tuple" : "object";
  bool load(_object* from, bool /*loose*/) {
    value = T(Object::borrow(from));
    return !std::is_same_v<T, pybind::tuple> || is_tuple(from);
  }
  T& get() { return value; }
  static Object cast(const T& result) {
    TORCH_CHECK_TYPE(result.held().get() != nullptr, "the py::object is empty");
    return result.held();
  }
  T value;
};

}  // namespace fusejit::python

#endif
