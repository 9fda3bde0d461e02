#define DOCTEST_CONFIG_IMPLEMENT
#include "tests/helpers.hpp"

int main(int argc, char** argv) {
  fusejit::test::clear_settings();
  return doctest::Context(argc, argv).run();
}
