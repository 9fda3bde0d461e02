#ifndef FUSEJIT_ATEN_ARRAY_REF_H
#define FUSEJIT_ATEN_ARRAY_REF_H

#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>
#include <ostream>
#include <vector>

#include <fusejit/aten/error.h>

namespace fusejit::aten {

/// A borrowed run of values.
template <class T>
class ArrayRef {
 public:
  using value_type = T;
  using iterator = const T*;
  using const_iterator = const T*;

  constexpr ArrayRef() = default;
  constexpr ArrayRef(const T& only) : data_(&only), size_(1) {}
  constexpr ArrayRef(const T* data, std::size_t size) : data_(data), size_(size) {}
  constexpr ArrayRef(const T* begin, const T* end) : data_(begin), size_(end - begin) {}
  ArrayRef(const std::vector<T>& values) : data_(values.data()), size_(values.size()) {}
  constexpr ArrayRef(const std::initializer_list<T>& values)
      : ArrayRef(values.begin(), values.size()) {}
  template <std::size_t n>
  constexpr ArrayRef(const std::array<T, n>& values) : data_(values.data()), size_(n) {}
  template <std::size_t n>
  constexpr ArrayRef(const T (&values)[n]) : data_(values), size_(n) {}

  constexpr const T* data() const { return data_; }
  constexpr std::size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const T* begin() const { return data_; }
  constexpr const T* end() const { return data_ + size_; }
  constexpr const T* cbegin() const { return begin(); }
  constexpr const T* cend() const { return end(); }
  constexpr auto rbegin() const { return std::make_reverse_iterator(end()); }
  constexpr auto rend() const { return std::make_reverse_iterator(begin()); }
  constexpr const T& operator[](std::size_t i) const { return data_[i]; }
  const T& front() const { return at(0); }
  const T& back() const { return at(size_ - 1); }
  std::vector<T> vec() const { return std::vector<T>(begin(), end()); }

  const T& at(std::size_t i) const {
    TORCH_CHECK(i < size_, "ArrayRef: index ", i, " is not below the length ", size_);
    return data_[i];
  }

  ArrayRef slice(std::size_t start, std::size_t count) const {
    TORCH_CHECK(start <= size_ && count <= size_ - start, "ArrayRef: the slice is out of range");
    return ArrayRef(data_ + start, count);
  }
  ArrayRef slice(std::size_t start) const { return slice(start, size_ - start); }

  bool equals(ArrayRef other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  friend bool operator==(ArrayRef a, ArrayRef b) { return a.equals(b); }
  friend bool operator!=(ArrayRef a, ArrayRef b) { return !a.equals(b); }

  friend std::ostream& operator<<(std::ostream& out, ArrayRef values) {
    out << '[';
    for (const T& value : values) out << (&value == values.begin() ? "" : ", ") << value;
    return out << ']';
  }

 private:
  const T* data_ = nullptr;
  std::size_t size_ = 0;
};

using IntArrayRef = ArrayRef<std::int64_t>;
using IntList = IntArrayRef;
using TensorList = ArrayRef<Tensor>;

}  // namespace fusejit::aten

#endif
