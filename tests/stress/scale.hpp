#pragma once

#include "support/process.hpp"

namespace fusejit::test {

/// The tests run the campaign's short form, and `./dev stress` sets STRESS for the long one.
inline int short_or_long(int in_tests, int in_campaign) {
  return environment("STRESS") ? in_campaign : in_tests;
}

}  // namespace fusejit::test
