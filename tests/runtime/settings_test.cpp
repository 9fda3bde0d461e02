// Settings as env files and people write them.
#include <nlohmann/json.hpp>

#include "tests/servers.hpp"

namespace fusejit::test {

TEST_CASE("a size that is too small to be meant is an error and empties nothing") {
  const Scratch scratch;
  run_probe(scratch, {"launch=8", "launch=16"});
  for (const char* size : {"10", "0.5", "1", "512", "4096", "20000", "10B", "1k"}) {
    for (const Result& result : {run_probe(scratch, {"launch=24"}, {{"FUSEJIT_CACHE_SIZE", size}}),
                                 run_cli(scratch, {"cache", "prune", "--max-size", size})}) {
      CHECK_NE(result.code, 0);
      CHECK_HAS(result.err, "hardly a kernel", "10G");
    }
  }
  CHECK_ERROR(Engine({.cache_dir = scratch / "cache", .cache_size = 10}), invalid_argument,
              "cache_size: 10 bytes");
  CHECK_EQ(scratch.files("cache", ".fjk").size(), 2);

  CHECK_HAS(run_probe(scratch, {"launch=8"}, {{"FUSEJIT_CACHE_SIZE", "1000000"}}).out,
            "disk_hits=1");
  CHECK_HAS(run_cli(scratch, {"cache", "prune", "--max-size", "1000000"}).out, "removed 0");
  CHECK_HAS(run_cli(scratch, {"cache", "prune", "--max-size", "0"}).out, "removed 2");
}

TEST_CASE(
    "~ is the home folder in every path, and what env files leave around a value is dropped") {
  const Scratch scratch;
  const std::string home = scratch / "home";
  for (const char* form : {"{}", "{}\r", "\"{}\"\r", " '{}' "}) {
    const auto spelled = [&](const char* value) { return replace_all(form, "{}", value); };
    Environment variables{{"HOME", home},
                          {"FUSEJIT_CACHE_DIR", spelled("~")},
                          {"FUSEJIT_BUNDLES", spelled("~/a") + ':' + spelled("~/b")},
                          {"FUSEJIT_CACHE_SIZE", spelled("2G")},
                          {"FUSEJIT_PDL", spelled("off")},
                          {"FUSEJIT_COMPILE", spelled("")}};
    const auto paths = {"FUSEJIT_RECORD", "FUSEJIT_NVRTC", "FUSEJIT_CUBLASLT", "FUSEJIT_NCCL",
                        "FUSEJIT_REMOTE_CA_FILE"};
    for (const char* name : paths) variables[name] = spelled("~/x y");
    const auto shown =
        nlohmann::json::parse(run_cli(scratch, {"doctor", "--json"}, variables).out).at("settings");
    for (const char* name : paths) CHECK_EQ(shown.at(name), home + "/x y");
    CHECK_EQ(shown.at("FUSEJIT_CACHE_DIR"), home);
    CHECK_EQ(shown.at("FUSEJIT_BUNDLES"), formatted("{0}/a:{0}/b", home));
    CHECK_EQ(shown.at("FUSEJIT_CACHE_SIZE"), "2.0 GiB");
    CHECK_EQ(shown.at("FUSEJIT_PDL"), "off");
  }
  run_probe(scratch, {"launch=8"}, {{"HOME", home}, {"FUSEJIT_CACHE_DIR", "~/x"}});
  CHECK_EQ(scratch.files("home/x", ".fjk").size(), 1);
  CHECK(list_folder(scratch.path()) == std::vector<std::string>{"home"});
}

TEST_CASE("a path that only a shell could read is an error and makes no folder") {
  const Scratch scratch;
  for (const auto& [path, cause] : Environment{{"$HOME/x", "no shell has expanded"},
                                               {"x/${USER}", "no shell has expanded"},
                                               {"~someone/x", "no shell has expanded"},
                                               {"`pwd`/x", "no shell has expanded"},
                                               {"~/x", "HOME names no folder"},
                                               {"\"x", "quote"},
                                               {"x # the cache", "comment"}}) {
    CHECK_HAS(run_probe(scratch, {"launch=8"}, {{"FUSEJIT_CACHE_DIR", path}, {"HOME", ""}}).err,
              "FUSEJIT_CACHE_DIR", cause);
  }
  CHECK(list_folder(scratch.path()).empty());
  CHECK_ERROR(Engine({.bundles = {"$HOME/k.fjb"}}), invalid_argument, "bundles", "no shell");
}

TEST_CASE("a secret from an env file is the same secret, or else an error") {
  const RedisServer server;
  const auto launch = [&](const char* secret) {
    return run_probe(Scratch(), {"launch=8"},
                     server.environment({{"FUSEJIT_REMOTE_SECRET", secret}}));
  };
  launch("$A1b'2");
  CHECK_HAS(launch("\"$A1b'2\"\r").out, "remote_hits=1");
  CHECK_HAS(launch("\"\"").err, "set but empty");
  for (const char* secret : {"$(cat /run/secrets/fusejit)", "${secret}", "\"$THE_SECRET\""})
    CHECK_HAS(launch(secret).err, "no shell has expanded");
}

}  // namespace fusejit::test
