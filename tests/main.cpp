#include "tests/helpers.hpp"
#include "tests/runner.hpp"

int main(int argc, char** argv) {
  fusejit::test::clear_settings();
  return fusejit::test::run_cases(argc, argv);
}
