/// AT_DISPATCH_*: runs a lambda with scalar_t set to a tensor's element type.
#ifndef FUSEJIT_ATEN_DISPATCH_H
#define FUSEJIT_ATEN_DISPATCH_H

#include <fusejit/aten/tensor.h>

namespace fusejit::aten {

inline ScalarType dispatched_type(ScalarType type) { return type; }
inline ScalarType dispatched_type(DeprecatedTypeProperties type) { return type.scalarType(); }

[[noreturn]] void throw_not_dispatched(const std::string& name, ScalarType type);

}  // namespace fusejit::aten

#define AT_DISPATCH_SWITCH(type, name, ...)                           \
  [&] {                                                               \
    const auto fusejit_type = ::fusejit::aten::dispatched_type(type); \
    switch (fusejit_type) {                                           \
      __VA_ARGS__                                                     \
      default:                                                        \
        ::fusejit::aten::throw_not_dispatched(name, fusejit_type);    \
    }                                                                 \
  }()

#define AT_PRIVATE_CASE_TYPE_USING_HINT(value, alias, ...)                                     \
  case value: {                                                                                \
    using alias [[maybe_unused]] = typename ::fusejit::aten::ScalarTypeToCppType<value>::type; \
    return __VA_ARGS__();                                                                      \
  }
#define AT_DISPATCH_CASE(value, ...) AT_PRIVATE_CASE_TYPE_USING_HINT(value, scalar_t, __VA_ARGS__)

#define AT_DISPATCH_CASE_FLOATING_TYPES(...) \
  AT_DISPATCH_CASE(::at::kDouble, __VA_ARGS__) AT_DISPATCH_CASE(::at::kFloat, __VA_ARGS__)
#define AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES(...) \
  AT_DISPATCH_CASE(::at::kHalf, __VA_ARGS__) AT_DISPATCH_CASE(::at::kBFloat16, __VA_ARGS__)
#define AT_DISPATCH_CASE_INTEGRAL_TYPES(...) \
  AT_DISPATCH_CASE(::at::kByte, __VA_ARGS__) \
  AT_DISPATCH_CASE(::at::kChar, __VA_ARGS__) \
  AT_DISPATCH_CASE(::at::kInt, __VA_ARGS__)  \
  AT_DISPATCH_CASE(::at::kLong, __VA_ARGS__) \
  AT_DISPATCH_CASE(::at::kShort, __VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES(...) \
  AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__)

// A family of types, and up to three more.
#define FUSEJIT_DISPATCH(family, type, name, ...) \
  AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family##_TYPES(__VA_ARGS__))
#define FUSEJIT_DISPATCH1(family, a, type, name, ...) \
  AT_DISPATCH_SWITCH(                                 \
      type, name, AT_DISPATCH_CASE_##family##_TYPES(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__))
#define FUSEJIT_DISPATCH2(family, a, b, type, name, ...)            \
  AT_DISPATCH_SWITCH(type, name,                                    \
                     AT_DISPATCH_CASE_##family##_TYPES(__VA_ARGS__) \
                         AT_DISPATCH_CASE(a, __VA_ARGS__) AT_DISPATCH_CASE(b, __VA_ARGS__))
#define FUSEJIT_DISPATCH3(family, a, b, c, type, name, ...)                                \
  AT_DISPATCH_SWITCH(type, name,                                                           \
                     AT_DISPATCH_CASE_##family##_TYPES(__VA_ARGS__)                        \
                         AT_DISPATCH_CASE(a, __VA_ARGS__) AT_DISPATCH_CASE(b, __VA_ARGS__) \
                             AT_DISPATCH_CASE(c, __VA_ARGS__))

#define AT_DISPATCH_FLOATING_TYPES(...) FUSEJIT_DISPATCH(FLOATING, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) \
  FUSEJIT_DISPATCH1(FLOATING, ::at::kHalf, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) FUSEJIT_DISPATCH1(FLOATING, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) FUSEJIT_DISPATCH2(FLOATING, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND3(...) FUSEJIT_DISPATCH3(FLOATING, __VA_ARGS__)
#define AT_DISPATCH_REDUCED_FLOATING_TYPES(...) FUSEJIT_DISPATCH(REDUCED_FLOATING, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(...) FUSEJIT_DISPATCH(INTEGRAL, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES_AND(...) FUSEJIT_DISPATCH1(INTEGRAL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES(...) FUSEJIT_DISPATCH(ALL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) FUSEJIT_DISPATCH1(ALL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) FUSEJIT_DISPATCH2(ALL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND3(...) FUSEJIT_DISPATCH3(ALL, __VA_ARGS__)
#define AT_DISPATCH_INDEX_TYPES(type, name, ...)                                       \
  AT_DISPATCH_SWITCH(type, name,                                                       \
                     AT_PRIVATE_CASE_TYPE_USING_HINT(::at::kInt, index_t, __VA_ARGS__) \
                         AT_PRIVATE_CASE_TYPE_USING_HINT(::at::kLong, index_t, __VA_ARGS__))

#endif
