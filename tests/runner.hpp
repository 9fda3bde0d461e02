/// Running the test cases, so that none passes without having tested anything.
#pragma once

#include <string_view>

/// Ends the test case, which then counts as skipped unless one of its checks has failed.
/// doctest::skip would hide it from CTest instead.
#define SKIP(reason) return ::fusejit::test::note_skip(reason)

namespace fusejit::test {

/// The exit code that CTest reports as a skip.
inline constexpr int skipped = 77;

void note_skip(std::string_view reason);

/// Gives the exit code. It is a failure if no case matches the filters, or if one checks nothing.
int run_cases(int argc, char** argv);

}  // namespace fusejit::test
