// The files in v1/ were written by the first release, and those in v2/ by the second. They never
// change, and must always open.
#include "cache/disk_cache.hpp"
#include "cache/remote_record.hpp"
#include "deploy/manifest_item.hpp"
#include "deploy/pack.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

fs::path sample(const char* name) { return source_folder() / "tests/formats/v1" / name; }

}  // namespace

TEST_CASE("a version 1 manifest opens and builds") {
  const Scratch scratch;
  const Manifest manifest = Manifest::from_file(sample("manifest.json"));
  CHECK_EQ(manifest.size(), 3);
  CHECK_HAS(manifest.to_json(), R"("arch": ["sm_80", "sm_90"])",
            R"("hidden": 64, "dtype": "bf16", "eps": 1e-05)", R"("X": {"fp32": 0.5})");
  CHECK_EQ(warm(Engine(scratch.config()), manifest, {.archs = {"sm_90"}}).failures.size(), 0);
}

TEST_CASE("a version 2 manifest opens and builds") {
  const Scratch scratch;
  const fs::path path = source_folder() / "tests/formats/v2/manifest.json";
  const Manifest manifest = Manifest::from_file(path);
  CHECK_EQ(manifest.size(), 3);
  CHECK(warm(Engine(scratch.config()), manifest).failures.empty());
  CHECK_EQ(Manifest::from_json(manifest.to_json()).size(), 3);
}

TEST_CASE("a version 2 manifest of extensions opens, and their bundle packs again") {
  const fs::path folder = source_folder() / "tests/formats/v2";
  const Manifest manifest = Manifest::from_file(folder / "extensions.json");
  CHECK_EQ(manifest.size(), 2);
  CHECK_EQ(manifest.to_json(), slurp(folder / "extensions.json"));

  const Bundle bundle(folder / "extensions.fjb");
  REQUIRE_EQ(bundle.size(), 1);
  const Entry entry = bundle.entry(bundle.row(0));
  CHECK_EQ(bundle.key(bundle.row(0))["name"], "sample");
  CHECK(entry.key.is_extension());
  CHECK(entry.binary.cubin.starts_with("PK"));
  CHECK_EQ(Manifest(manifest).add(manifest_of(bundle)).size(), 2);

  const Scratch scratch;
  CHECK_EQ(pack(scratch.config(), manifest_of(bundle), scratch / "again.fjb", {}).cached, 1);
  const Bundle again(scratch / "again.fjb");
  CHECK(again.entry(again.row(0)).encode() == entry.encode());
}

TEST_CASE("a version 1 bundle opens whole") {
  const Bundle bundle(sample("bundle.fjb"));
  CHECK(bundle.writer().starts_with("fusejit 0.1.0 "));
  CHECK_EQ(manifest_of(bundle).to_json(), Manifest::from_file(sample("manifest.json")).to_json());
  std::map<std::string, int> counts;
  for (std::size_t i = 0; i < bundle.size(); ++i) {
    const Entry entry = bundle.entry(bundle.rows(bundle.row(i).id).at(0));
    CHECK(entry.binary.cubin.starts_with("\177ELF"));
    ++counts[formatted("{} {}", entry.key["name"], entry.key["arch"])];
  }
  CHECK(counts == std::map<std::string, int>{{"fill<T> sm_80", 2},
                                             {"fill<T> sm_90", 2},
                                             {"rms_norm sm_80", 2},
                                             {"rms_norm sm_90", 2}});
}

TEST_CASE("a version 1 cache opens whole") {
  const std::vector<StoredFile> files = DiskCache(sample("cache"), 0).files();
  REQUIRE_EQ(files.size(), 1);
  const Entry entry = files[0].read();
  CHECK_EQ(entry.key.group("param"), R"(N=1 ON=true S="s" T=fp32 X=0.5f Y=0.25)");
  CHECK_EQ(entry.binary.compiler.name(), "NVRTC 13.0");
  CHECK_EQ(entry.binary.symbol, "_Z4fillIfEvPT_");
  CHECK_EQ(entry.binary.signature, "float*");
  CHECK(entry.binary.parameter_sizes == std::vector<std::uint32_t>{8});
  CHECK_EQ(entry.binary.resources.registers, 8);
  CHECK_EQ(entry.sources.size(), 3);
  CHECK(entry.compile_time.has_value());
  CHECK(entry.binary.cubin.starts_with("\177ELF"));
}

TEST_CASE("a version 1 record of the remote opens whole") {
  const Entry stored = DiskCache(sample("cache"), 0).files().at(0).read();
  const RecordPlace place{
      "fusejit:v1:kernel:6d336ad6a6caf252c0b98d301fc01f4eab7827a107af8de81584579238bc0145",
      "04c7d73dedf41f08"};
  CHECK(open_record(slurp(sample("remote.record")), place, "secret").encode() == stored.encode());
}

TEST_CASE("a version 2 record of the remote opens whole") {
  const Key key({{"name", "k"}, {"kind", "kernel"}, {"flag 1", "-DN=1"}});
  const Entry stored = DiskCache(sample("cache"), 0).files().at(0).read();
  const RecordPlace place{RecordPlace::key_of(key.id()), "04c7d73dedf41f08"};
  const Entry entry =
      open_record(slurp(source_folder() / "tests/formats/v2/remote.record"), place, "secret");
  CHECK_EQ(entry.key["id"], hex(key.id()));
  CHECK_EQ(entry.binary.symbol, stored.binary.symbol);
  CHECK(entry.binary.cubin == stored.binary.cubin);
}

}  // namespace fusejit::test
