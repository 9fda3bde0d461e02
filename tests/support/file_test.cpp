#include "tests/helpers.hpp"

namespace fusejit::test {

TEST_CASE("saving a file removes what killed writers left and nothing else") {
  const Scratch scratch;
  const fs::path abandoned = scratch.write(".fusejit-0123456789abcdef.tmp", "half");
  const FileLock writing(scratch / ".fusejit-fedcba9876543210.tmp", {});
  for (const char* theirs : {".fusejit-", ".fusejit-notes.tmp", "k.0123456789abcdef.tmp",
                             ".fusejit-0123456789abcdef.tmp.bak"})
    scratch.write(theirs, "precious");
  const fs::path path = scratch / std::string(255, 'k');
  save_file(path, "whole", Durability::none);
  CHECK_EQ(slurp(path), "whole");
  CHECK_FALSE(fs::exists(abandoned));
  CHECK_EQ(scratch.files("").size(), 6);
}

TEST_CASE("writers in one folder do not sweep each other away") {
  const Scratch scratch;
  in_threads(4, [&](int thread) {
    for (int i = 0; i < 200; ++i)
      save_file(scratch / std::to_string(thread), std::to_string(i), Durability::none);
  });
  for (const fs::path& file : scratch.files("")) CHECK_EQ(slurp(file), "199");
  CHECK_EQ(scratch.files("").size(), 4);
}

}  // namespace fusejit::test
