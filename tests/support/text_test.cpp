#include "support/arch.hpp"
#include "support/hash.hpp"
#include "support/value.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {

TEST_CASE("sizes are read in powers of 1024") {
  CHECK_EQ(parse_size("4096"), 4096);
  CHECK_EQ(parse_size("512M"), 512 << 20);
  CHECK_EQ(parse_size(" 1.5 GiB "), 3 << 29);
  CHECK_EQ(parse_size("2kb"), 2048);
  for (const char* bad : {"", "-1", "1,5G", "G", "12 parsecs", "99999999T"}) {
    CHECK_ERROR(parse_size(bad), invalid_argument, "not a size");
  }
}

TEST_CASE("lengths of time need a unit") {
  using namespace std::chrono_literals;
  CHECK(parse_duration("500ms") == 500ms);
  CHECK(parse_duration(" 1.5 minutes ") == 90s);
  CHECK(parse_duration("2w") == 336h);
  CHECK(parse_duration("0") == 0s);
  for (const char* bad : {"", "30", "-1s", "6M", "1,5h", "s", "1e30d", "99999999w"})
    CHECK_ERROR(parse_duration(bad), invalid_argument, "not a length of time");
}

TEST_CASE("architectures and dtypes are read as people write them") {
  for (const char* text : {"sm_90", "SM_90", "sm90", "90", "9.0", " 9.0 ", "9.0a", "sm_90a",
                           "9.0+PTX", "9.0a+PTX", "Hopper"})
    CHECK_EQ(Arch::parse(text).number, 90);
  CHECK_EQ(Arch::parse("12.0").name(), "sm_120");
  CHECK_ERROR(Arch::parse("sm_91"), invalid_argument, "did you mean 'sm_90'");
  CHECK_ERROR(Arch::parse("compute_90"), invalid_argument, "unknown architecture");
  CHECK(Arch::parse_list("Ampere;Ada 10.0f, 12.0+PTX\r\n") ==
        std::vector<Arch>{{80}, {86}, {89}, {100}, {120}});
  for (const char* bad : {"9.0b", "9.0+", "+PTX", "a", "Ampere"})
    CHECK_ERROR(Arch::parse(bad), invalid_argument, "unknown architecture");
  CHECK_ERROR(Arch::parse_list(";"), invalid_argument, "empty");
  for (const char* text : {"bf16", "BF16", "bfloat16", "torch.bfloat16"})
    CHECK(parse_dtype(text) == DType::bf16);
  for (int i = 0; i <= static_cast<int>(DType::boolean); ++i) {
    CHECK(parse_dtype(name_of(static_cast<DType>(i))) == static_cast<DType>(i));
  }
  CHECK_ERROR(parse_dtype("bf61"), invalid_argument, "did you mean 'bf16'");
}

TEST_CASE("a cubin runs on later minor versions of its major") {
  CHECK(Arch{89}.runnable() == std::vector<Arch>{{89}, {86}, {80}});
  CHECK(Arch{90}.runnable() == std::vector<Arch>{{90}});
  CHECK(Arch{87}.runnable() == std::vector<Arch>{{87}});
  CHECK(Arch{103, true}.runnable() == std::vector<Arch>{{103, true}});
}

TEST_CASE("text is decoded from the encodings that editors save") {
  CHECK_EQ(decode_text("\xEF\xBB\xBF{}"), "{}");
  CHECK_EQ(decode_text(std::string("\xFF\xFE{\0\xE9\0", 6)), "{é");
  CHECK_EQ(decode_text(std::string("\xFE\xFF\0{\0}", 6)), "{}");
  CHECK_ERROR(decode_text(std::string("\xFF\xFE{\0}", 5)), invalid_argument, "UTF-16");
}

TEST_CASE("the hashes are SHA-256 and XXH3") {
  CHECK_EQ(hex(sha256("abc")), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  CHECK_EQ(checksum(""), 0x2d06800538d394c2);
  CHECK(parse_digest(hex(sha256("abc"))) == sha256("abc"));
}

TEST_CASE("HMAC-SHA-256 gives RFC 4231's values") {
  CHECK_EQ(hex(hmac_sha256("Jefe", "what do ya want for nothing?")),
           "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  CHECK_EQ(hex(hmac_sha256(std::string(131, '\xaa'),
                           "Test Using Larger Than Block-Size Key - Hash Key First")),
           "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

}  // namespace fusejit::test
