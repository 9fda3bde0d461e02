#define DOCTEST_CONFIG_IMPLEMENT
#include "tests/runner.hpp"

#include <cstdlib>
#include <iostream>

#include <doctest/doctest.h>

namespace fusejit::test {
namespace {

struct {
  const char* name = "";  ///< Of the case that is running.
  bool is_skipped = false;
  unsigned skips = 0;
  int code = EXIT_SUCCESS;
} cases;

struct Tally : doctest::IReporter {
  explicit Tally(const doctest::ContextOptions& /*options*/) {}

  void test_case_start(const doctest::TestCaseData& test) override {
    cases.name = test.m_name;
    cases.is_skipped = false;
  }

  void test_case_end(const doctest::CurrentTestCaseStats& stats) override {
    if (cases.is_skipped) {
      ++cases.skips;
    } else if (stats.testCaseSuccess && stats.numAssertsCurrentTest == 0) {
      std::cerr << "error: '" << cases.name << "' checked nothing\n";
      cases.code = EXIT_FAILURE;
    }
  }

  void test_run_end(const doctest::TestRunStats& stats) override {
    if (stats.numTestCasesPassingFilters == 0) {
      std::cerr << "error: no test case matches the filters\n";
      cases.code = EXIT_FAILURE;
    } else if (stats.numTestCasesPassingFilters == cases.skips) {
      cases.code = skipped;
    }
  }

  void report_query(const doctest::QueryData&) override {}
  void test_run_start() override {}
  void test_case_reenter(const doctest::TestCaseData&) override {}
  void test_case_exception(const doctest::TestCaseException&) override {}
  void test_case_skipped(const doctest::TestCaseData&) override {}
  void subcase_start(const doctest::SubcaseSignature&) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData&) override {}
  void log_message(const doctest::MessageData&) override {}
};

REGISTER_LISTENER("tally", 0, Tally);

}  // namespace

void note_skip(std::string_view reason) {
  std::cerr << "skipped '" << cases.name << "': " << reason << '\n';
  cases.is_skipped = true;
}

int run_cases(int argc, char** argv) {
  const int code = doctest::Context(argc, argv).run();
  return code != EXIT_SUCCESS ? code : cases.code;
}

}  // namespace fusejit::test
