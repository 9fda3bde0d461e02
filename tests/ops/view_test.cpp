#include "ops/core/view.hpp"

#include "tests/helpers.hpp"

namespace fusejit::test {

TEST_CASE("a Divisor divides every number below 2^31") {
  for (const std::int64_t value : {1, 2, 3, 7, 257, 65535, 1000003, 1 << 30, INT32_MAX}) {
    const Divisor by = divisor(value);
    const std::int64_t last = INT32_MAX / value * value;
    for (const std::int64_t n :
         {std::int64_t{0}, value - 1, value, last - 1, last, std::int64_t{INT32_MAX}})
      CHECK_EQ((n + (n * by.multiplier >> 32)) >> by.shift, n / value);
  }
}

}  // namespace fusejit::test
