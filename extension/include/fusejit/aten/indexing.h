#ifndef FUSEJIT_ATEN_INDEXING_H
#define FUSEJIT_ATEN_INDEXING_H

#include <fusejit/aten/call.h>

namespace fusejit::aten::indexing {

inline constexpr nullopt_t None = nullopt;

struct EllipsisIndexType {};
inline constexpr EllipsisIndexType Ellipsis;

struct Slice {
  Slice(optional<std::int64_t> start = None, optional<std::int64_t> stop = None,
        optional<std::int64_t> step = None);
  python::Object object;
};

struct TensorIndex {
  TensorIndex(nullopt_t);
  TensorIndex(EllipsisIndexType);
  TensorIndex(const char* dots);
  TensorIndex(const Slice& slice);
  TensorIndex(const Tensor& tensor);
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  TensorIndex(T value) : object(python::Argument(Scalar(value)).object) {}

  python::Object object;
};

}  // namespace fusejit::aten::indexing

#endif
